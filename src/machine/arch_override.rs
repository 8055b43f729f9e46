//! The variable with which users make ROCm take their GPU for another chip.

/// It holds for every GPU, or with `_N` appended, for the driver's node `N`.
pub const VARIABLE: &str = "HSA_OVERRIDE_GFX_VERSION";

/// The chip that a value names: gfx90a for `9.0.10`.
pub fn chip(version: &str) -> Option<String> {
    let parts: Option<Vec<u32>> = version.split('.').map(|part| part.parse().ok()).collect();
    let [major, minor, stepping] = parts?.try_into().ok()?;
    Some(format!("gfx{major}{minor:x}{stepping:x}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_three_numbers_name_a_chip() {
        assert_eq!(chip("11.0.0").as_deref(), Some("gfx1100"));
        assert_eq!(["11", "11.0.0.0", "gfx1100", ""].map(chip), [const { None }; 4]);
    }
}
