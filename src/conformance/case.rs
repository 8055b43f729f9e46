//! A named call with its limits.

use std::slice;

use rayon::ThreadPoolBuilder;

use super::{
    Answer, BandSize, Cache, Call, Inputs, Kind, Limits, Options, Pattern, Placement, Quantity,
    Random, Shape, Verdict, cases,
};
use crate::{DType, Device, DeviceId, Error, Result, Stream, Workload};

/// A call that is built so that one kind of fault makes it fail.
#[derive(Clone, Debug)]
pub struct Case {
    /// The name to select it by, such as `key-offset`.
    pub name: &'static str,
    /// The fault that it exposes, as a noun phrase.
    pub catches: &'static str,
    /// The limits that it is held to.
    pub limits: Limits,
    shape: Shape,
    value_dim: usize,
    dtypes: &'static [DType],
    scale: Option<f32>,
    placements: [Placement; 4],
    shape_inputs: fn(&mut Inputs),
    set_options: fn(&mut Options),
    block_lists: Option<fn() -> Pattern>,
    cache: Option<Cache>,
    parts: usize,
    splits: usize,
    is_forward_only: bool,
    bands: BandSize,
    /// A result that cancels, but that five products must get right on average all the same.
    averaged_with_five_products: Option<Quantity>,
}

impl Case {
    /// Every case.
    pub fn all() -> Vec<Self> {
        cases::all()
    }

    /// A few, each in one dtype, that between them reach every kind of kernel.
    pub fn quick() -> Vec<Self> {
        let narrow = |case: Self| {
            let &(_, dtypes) = cases::QUICK.iter().find(|(name, _)| *name == case.name)?;
            Some(case.dtypes(dtypes))
        };
        Self::all().into_iter().filter_map(narrow).collect()
    }

    /// The case of this name.
    pub fn named(name: &str) -> Result<Self> {
        Self::all().into_iter().find(|case| case.name == name).ok_or_else(|| {
            let names: Vec<_> = Self::all().iter().map(|case| case.name).collect();
            let fix = format!("use one of {}", names.join(", "));
            Error::invalid("name", format!("there is no case {name:?}"), fix)
        })
    }

    /// The dtypes that it runs in on a device, or why there are none. Only fp8 may be left out.
    pub fn dtypes_on(&self, device: &Device) -> Result<Vec<DType>> {
        let supports = |&dtype: &DType| device.supports(Workload::new(dtype, self.shape.head_dim));
        let mut dtypes = self.dtypes.to_vec();
        dtypes.retain(|dtype| !dtype.is_fp8() || supports(dtype).is_ok());
        if dtypes.is_empty() { supports(&self.dtypes[0]).map(|()| dtypes) } else { Ok(dtypes) }
    }

    /// Runs the case twice in each of its dtypes, with each backward pass that the device has for it.
    pub fn run(&self, stream: &Stream) -> Result<Vec<Verdict>> {
        Ok(self.run_on_each(slice::from_ref(stream))?.remove(0))
    }

    /// The same on several streams, which share the answers in float64.
    pub fn run_on_each(&self, streams: &[Stream]) -> Result<Vec<Vec<Verdict>>> {
        let dtypes = streams.iter().map(|stream| self.dtypes_on(stream.device()));
        let dtypes = dtypes.collect::<Result<Vec<_>>>()?;
        let mut verdicts = vec![Vec::new(); streams.len()];
        for dtype in self.dtypes.iter().filter(|x| dtypes.iter().any(|own| own.contains(x))) {
            let call = self.call(*dtype)?;
            let answer = Answer::of(&call)?;
            for index in (0..streams.len()).filter(|&index| dtypes[index].contains(dtype)) {
                verdicts[index].push(self.verdict(&streams[index], &call, &answer)?);
            }
        }
        Ok(verdicts)
    }

    /// The call that the case makes in `dtype`.
    pub fn call(&self, dtype: DType) -> Result<Call> {
        let random = &mut Random::new(0);
        let mut inputs = Inputs::with_value_dim(dtype, self.shape, self.value_dim, random);
        let mut options =
            Options { block_lists: self.block_lists.map(|make| make()), ..Options::default() };
        (self.shape_inputs)(&mut inputs);
        (self.set_options)(&mut options);
        let call = Call::new(self.shape, inputs)
            .scale(self.scale)
            .placed(self.placements)
            .in_splits(self.splits)
            .with(options)?;
        let call = if self.is_forward_only { call.forward_only() } else { call };
        match self.cache {
            Some(cache) => call.through(cache),
            None if dtype.is_fp8() => call.descaled(),
            None => Ok(call.in_parts(self.parts)),
        }
    }

    fn verdict(&self, stream: &Stream, call: &Call, answer: &Answer) -> Result<Verdict> {
        let five_products = call.with_five_products(stream.device(), self.bands);
        let calls: Vec<_> = [call].into_iter().chain(&five_products).collect();
        let runs = calls.iter().map(|call| call.run(stream)).collect::<Result<Vec<_>>>()?;
        let mut verdicts = vec![self.limits.judge_by(answer, call, &runs[0])?];
        if let Some(results) = runs.get(1) {
            let mut limits = self.limits.clone();
            limits.per_element.retain(|&other| Some(other) != self.averaged_with_five_products);
            verdicts.push(limits.judge_by(answer, call, results)?);
        }
        for ((call, results), verdict) in calls.iter().zip(&runs).zip(&mut verdicts) {
            if !with_other_threads(stream, || call.run(stream))?.is_identical_to(results) {
                verdict.faults.push("a second run gave other bits".into());
            }
        }
        let mut verdict = verdicts.remove(0);
        if let Some(other) = verdicts.pop() {
            verdict.add_five_products(other);
            if !runs[0].has_output_of(&runs[1]) {
                verdict.faults.push("saving the residual changed the output".into());
            }
        }
        if !call.has_its_dropout_mask_on(stream)? {
            verdict.faults.push("the dropout mask that it writes is not the CPU's".into());
        }
        Ok(verdict)
    }

    /// Random inputs in fp16 and bf16.
    pub(super) fn new(name: &'static str, catches: &'static str, shape: Shape) -> Self {
        Self {
            name,
            catches,
            limits: Limits::new(Kind::Random),
            shape,
            value_dim: shape.head_dim,
            dtypes: &[DType::F16, DType::BF16],
            scale: None,
            placements: [Placement::Contiguous; 4],
            shape_inputs: |_| {},
            set_options: |_| {},
            block_lists: None,
            cache: None,
            parts: 1,
            splits: 1,
            is_forward_only: false,
            bands: BandSize::Planned,
            averaged_with_five_products: None,
        }
    }

    /// Changes the random inputs into ones of another `kind`.
    pub(super) fn inputs(mut self, kind: Kind, shape_inputs: fn(&mut Inputs)) -> Self {
        self.limits.kind = kind;
        Self { shape_inputs, ..self }
    }

    pub(super) fn options(self, set_options: fn(&mut Options)) -> Self {
        Self { set_options, ..self }
    }

    pub(super) fn block_lists(self, pattern: fn() -> Pattern) -> Self {
        Self { block_lists: Some(pattern), ..self }
    }

    pub(super) fn through(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    pub(super) fn in_parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    pub(super) fn in_splits(self, splits: usize) -> Self {
        Self { splits, ..self }
    }

    pub(super) fn forward_only(self) -> Self {
        Self { is_forward_only: true, ..self }
    }

    pub(super) fn in_smallest_bands(self) -> Self {
        Self { bands: BandSize::Smallest, ..self }
    }

    pub(super) fn averaged_with_five_products(self, quantity: Quantity) -> Self {
        Self { averaged_with_five_products: Some(quantity), ..self }
    }

    pub(super) fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    pub(super) fn per_element(mut self, quantities: &[Quantity]) -> Self {
        self.limits.per_element = quantities.into();
        self
    }

    pub(super) fn dtypes(self, dtypes: &'static [DType]) -> Self {
        Self { dtypes, ..self }
    }

    pub(super) fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    pub(super) fn placed(self, placements: [Placement; 4]) -> Self {
        Self { placements, ..self }
    }
}

/// On the CPU, runs `work` on another number of threads than the current one.
fn with_other_threads<T: Send>(
    stream: &Stream,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    if stream.device().id() != DeviceId::Cpu {
        return work();
    }
    let threads = if rayon::current_num_threads() == 3 { 2 } else { 3 };
    let pool = ThreadPoolBuilder::new().num_threads(threads).build().map_err(|error| {
        let reason = format!("{threads} more threads cannot be started ({error})");
        Error::unsupported(DeviceId::Cpu, reason, "raise the limit on processes")
    })?;
    pool.install(work)
}
