//! A listing of AMD assembly, as kernels whose instructions can be followed along every branch.

use std::collections::{BTreeMap, BTreeSet};

use super::instruction::Instruction;

pub struct Kernel<'a> {
    pub arch: &'a str,
    pub name: &'a str,
    pub instructions: Vec<Instruction<'a>>,
    /// For each instruction, those that can run next.
    pub successors: Vec<Vec<usize>>,
    /// The `.amdhsa_` directives that have a number, without that prefix.
    pub descriptor: BTreeMap<&'a str, u32>,
}

impl<'a> Kernel<'a> {
    /// The kernels in the output of `clang -S`, or of `llvm-objdump --symbolize-operands`.
    pub fn parse_all(arch: &'a str, listing: &'a str) -> Result<Vec<Self>, String> {
        let (mut kernels, mut labels) = (Vec::<Self>::new(), BTreeMap::new());
        let mut described = None;
        for (line, text) in listing.lines().enumerate() {
            let text = text.split_once(';').or(text.split_once('/')).map_or(text, |(text, _)| text);
            let text = text.trim_ascii();
            if text == ".amdgpu_metadata" {
                break;
            } else if let Some(label) = text.strip_suffix(':') {
                let label = label.trim_matches(['<', '>']);
                if !label.starts_with(['.', 'L']) {
                    kernels.push(Self::empty(arch, label));
                } else if let Some(kernel) = kernels.last() {
                    labels.insert((kernel.name, label), kernel.instructions.len());
                }
            } else if let Some(directive) = text.strip_prefix(".amdhsa_") {
                let (key, value) = directive.split_once(' ').unwrap_or((directive, ""));
                if key == "kernel" {
                    described = kernels.iter().position(|kernel| kernel.name == value);
                } else if let (Some(index), Ok(value)) = (described, value.parse()) {
                    kernels[index].descriptor.insert(key, value);
                }
            } else if let (Some(kernel), [b'a'..=b'z', ..]) = (kernels.last_mut(), text.as_bytes())
            {
                kernel.instructions.push(Instruction::parse(line, text));
            }
        }
        // The other symbols are data.
        kernels.retain(|kernel| !kernel.instructions.is_empty());
        kernels.iter_mut().try_for_each(|kernel| kernel.link(&labels))?;
        if kernels.is_empty() { Err("the listing has no kernel".into()) } else { Ok(kernels) }
    }

    fn empty(arch: &'a str, name: &'a str) -> Self {
        let (instructions, successors, descriptor) = Default::default();
        Self { arch, name, instructions, successors, descriptor }
    }

    fn link(&mut self, labels: &BTreeMap<(&str, &str), usize>) -> Result<(), String> {
        for (index, instruction) in self.instructions.iter().enumerate() {
            let target = || {
                let label = instruction.text.rsplit(' ').next().unwrap_or_default();
                let lost = || format!("`{}` in {} leads nowhere", instruction.text, self.name);
                labels.get(&(self.name, label)).copied().ok_or_else(lost)
            };
            let mut next = match instruction.mnemonic {
                "s_endpgm" => vec![],
                "s_branch" => vec![target()?],
                _ if instruction.is("s_cbranch") => vec![index + 1, target()?],
                _ => vec![index + 1],
            };
            next.retain(|&next| next < self.instructions.len());
            self.successors.push(next);
        }
        Ok(())
    }

    /// Shows `visit` what can run after the instruction `from`, on every path. It gets each
    /// instruction with the state of the path so far, and returns the state to go on with, if any.
    pub fn follow<State: Copy + Ord>(
        &self,
        from: usize,
        start: State,
        mut visit: impl FnMut(&Instruction, State) -> Option<State>,
    ) {
        // Paths can only multiply at a branch, so only there must they be remembered.
        let (mut pending, mut branches) = (vec![(from, start)], BTreeSet::new());
        while let Some((last, state)) = pending.pop() {
            for &next in &self.successors[last] {
                if next != last + 1 && !branches.insert((next, state)) {
                    continue;
                }
                if let Some(state) = visit(&self.instructions[next], state) {
                    pending.push((next, state));
                }
            }
        }
    }
}
