//! Real code objects. Their records decide which launches are valid, and their source runs.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use crate::code_object::{self, Kernel};
use crate::fault::{Result, fault};
use crate::launch::SKIPS_KERNELS;
use crate::table::{Family, Unit, Vendor};
use crate::{Chip, HostCode, Launch};

/// A code object that is loaded on a chip.
pub struct Module {
    chip: Chip,
    target: String,
    kernels: Vec<Kernel>,
    /// Built at the first launch, since most programs use few of the modules that they load.
    host_code: OnceLock<Result<HostCode>>,
}

/// A kernel of a [`Module`].
pub struct Function {
    module: Arc<Module>,
    kernel: Kernel,
    dynamic_lds_limit: u32,
}

impl Module {
    /// Checks that `bytes` is a code object that `chip` can run.
    pub fn load(bytes: &[u8], chip: &Chip) -> Result<Arc<Self>> {
        let object =
            code_object::parse(bytes).map_err(|error| fault!(WrongCodeObject, "{error}"))?;
        let fits = |kernel: &Kernel| {
            kernel.lds_bytes <= chip.lds_bytes && kernel.wave_size as usize == chip.wave_size
        };
        if !chip.runs(&object.arch) || !object.kernels.iter().all(fits) {
            return Err(fault!(
                WrongCodeObject,
                "{} cannot run this {} code",
                chip.arch,
                object.arch
            ));
        }
        Ok(Arc::new(Self {
            chip: chip.clone(),
            target: object.arch,
            kernels: object.kernels,
            host_code: OnceLock::new(),
        }))
    }

    /// Looks a kernel up.
    pub fn function(self: &Arc<Self>, symbol: &str) -> Result<Function> {
        let kernel = self.kernels.iter().find(|kernel| kernel.symbol == symbol);
        let kernel = kernel.ok_or_else(|| fault!(MissingSymbol, "the module has no {symbol}"))?;
        Ok(Function { module: self.clone(), kernel: kernel.clone(), dynamic_lds_limit: 48 << 10 })
    }

    fn build(&self, symbol: &str) -> Result<HostCode> {
        let family = Family::of(&self.target);
        let mut units = family.into_iter().flat_map(Unit::of);
        let unit = units.find(|unit| unit.symbols().iter().any(|known| known == symbol));
        let (Some(unit), Some(family)) = (unit, family) else {
            return Err(fault!(HostBuild, "the kernel table has no source for {symbol}"));
        };
        let source = HostCode::source_folder().join(unit.source());
        // SAFETY: the project's kernels touch memory only through the headers that are replaced.
        unsafe { HostCode::build(&source, &unit.defines(family), &self.chip) }
    }
}

impl Function {
    /// Raises the limit on the LDS that a launch may ask for.
    pub fn allow_dynamic_lds(&mut self, bytes: u32) -> Result<()> {
        if bytes > self.module.chip.lds_bytes {
            return Err(fault!(BadLaunch, "{} has no {bytes} bytes of LDS", self.module.chip.arch));
        }
        self.dynamic_lds_limit = bytes;
        Ok(())
    }

    /// Checks a launch against the code object and the runtime's limits.
    pub fn launch(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_lds_bytes: u32,
        argument: &[u8],
    ) -> Result<Launch> {
        let Kernel { symbol, threads, argument_bytes, lds_bytes, .. } = &self.kernel;
        if block != [*threads, 1, 1] {
            return Err(fault!(BadLaunch, "{symbol} takes blocks of {threads}, not {block:?}"));
        }
        if argument.len() != *argument_bytes as usize {
            let given = argument.len();
            return Err(fault!(BadLaunch, "{symbol} takes {argument_bytes} bytes, not {given}"));
        }
        if grid.contains(&0)
            || grid[0].checked_mul(*threads).is_none()
            || grid[1].max(grid[2]) > 65_535
        {
            return Err(fault!(BadLaunch, "a grid of {grid:?} is outside the limits"));
        }
        if dynamic_lds_bytes > self.dynamic_lds_limit {
            return Err(fault!(
                BadLaunch,
                "{symbol} was not allowed {dynamic_lds_bytes} bytes of LDS"
            ));
        }
        let is_static = self.module.chip.vendor == Vendor::Amd;
        let lds_bytes = dynamic_lds_bytes + if is_static { *lds_bytes } else { 0 };
        if SKIPS_KERNELS.load(Ordering::Relaxed) {
            let (symbol, chip, argument) = (symbol.clone(), self.module.chip.clone(), Vec::new());
            return Ok(Launch {
                symbol,
                entry: None,
                chip,
                grid,
                threads: *threads,
                lds_bytes,
                argument,
            });
        }
        let code = self.module.host_code.get_or_init(|| self.module.build(symbol)).clone()?;
        // SAFETY: both builds of the source assert the argument's size.
        unsafe { code.launch(symbol, grid, *threads, lds_bytes, argument) }
    }
}
