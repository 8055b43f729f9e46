//! One GPU and its kernels.

use std::sync::{Arc, Mutex, PoisonError};

use super::modules::{BuiltUnit, Kernel};
use super::runtime::api::Handle;
use super::runtime::{Kind, Object, Runtime};
use super::table::speeds::Speeds;
use super::table::{Family, HEAD_DIM_BUCKETS, Unit, Utility, Vendor};
use super::{catalog, discover, watchdog};
use crate::{DeviceId, DeviceInfo, Error, Result, Workload};

/// A GPU. There is one context for each, and it lives as long as the process.
pub(crate) struct Context {
    pub info: DeviceInfo,
    pub(super) runtime: &'static Runtime,
    pub(super) index: u32,
    pub(super) memory_bytes: usize,
    pub speeds: Option<&'static Speeds>,
    /// The seconds that one launch may take.
    pub(super) launch_limit: Option<f64>,
    /// Or why this build has none for this GPU.
    units: Result<Vec<BuiltUnit>>,
    /// Held while a call orders its stream after others and queues its work.
    pub(super) queueing: Mutex<()>,
}

impl Context {
    pub fn open(vendor: Vendor, index: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = open.iter().find(|open| open.info.id == DeviceId::of(vendor, index))
        {
            return Ok(context.clone());
        }
        let runtime = discover::runtime_with(vendor, index)?;
        let info = runtime.describe(index)?;
        let units = BuiltUnit::all_for(&info);
        let (memory_bytes, speeds) = (runtime.memory(index)?, catalog::speeds_of(&info));
        let context = Arc::new(Self {
            launch_limit: watchdog::launch_limit(runtime, &info)?,
            info,
            runtime,
            index,
            memory_bytes,
            speeds,
            units,
            queueing: Mutex::default(),
        });
        // NVIDIA's driver compiles what it loads, which takes seconds for each unit of attention.
        let can_wait = |built: &&BuiltUnit| {
            vendor == Vendor::Nvidia && !matches!(built.unit, Unit::Utility(_))
        };
        let mut now = context.units.iter().flatten().filter(|built| !can_wait(built));
        context.enter(|_| now.try_for_each(|built| context.load(built).map(drop)))?;
        open.push(context.clone());
        Ok(context)
    }

    /// Whether `workload` runs here with every option.
    pub fn supports(&self, workload: Workload) -> Result<()> {
        self.unit_for(workload, true).map(drop)
    }

    /// By [`Role`](super::table::Role).
    pub(super) fn kernels_for(&self, workload: Workload, needs_general: bool) -> Result<&[Kernel]> {
        self.load(self.unit_for(workload, needs_general)?)
    }

    /// By [`DecodeRole`](super::table::DecodeRole), with or without a cache.
    pub(super) fn decode_kernels(&self, workload: Workload) -> Result<&[Kernel]> {
        self.kernels_for(Workload { cache: Some(workload.dtype), ..workload }, true)
    }

    /// By [`FiveProductRole`](super::table::FiveProductRole). `None` if the table has none for
    /// `workload` on this family.
    pub(super) fn five_product_kernels(&self, workload: Workload) -> Result<Option<&[Kernel]>> {
        self.of_first_bucket(workload, |dtype, head_dim| Unit::FiveProducts { dtype, head_dim })
    }

    /// By [`Role`](super::table::Role). `None` if block lists take the general kernels.
    pub(super) fn sparse_kernels(&self, workload: Workload) -> Result<Option<&[Kernel]>> {
        self.of_first_bucket(workload, |dtype, head_dim| Unit::Sparse { dtype, head_dim })
    }

    /// The kernels of the smallest unit of this kind that `workload` fits, if the family has one.
    fn of_first_bucket(
        &self,
        workload: Workload,
        kind: fn(&'static str, usize) -> Unit,
    ) -> Result<Option<&[Kernel]>> {
        let buckets = HEAD_DIM_BUCKETS.iter().filter(|&&bucket| workload.fits(bucket));
        let fits = |unit| buckets.clone().any(|&x| unit == kind(workload.dtype.name(), x));
        self.find(fits)?.map(|built| self.load(built)).transpose()
    }

    /// By [`RouteRole`](super::table::RouteRole).
    pub(super) fn route_kernels(&self) -> Result<&[Kernel]> {
        self.utility_kernels(Utility::Routes)
    }

    pub(super) fn utility(&self, utility: Utility) -> Result<Kernel> {
        Ok(self.utility_kernels(utility)?[0])
    }

    fn utility_kernels(&self, utility: Utility) -> Result<&[Kernel]> {
        let built = self.find(|unit| unit == Unit::Utility(utility))?;
        self.load(built.expect("the table lists every utility"))
    }

    /// Runs `work` with this GPU as the thread's current device.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        self.runtime.on_device(self.index, || work(self.runtime))
    }

    /// # Safety
    ///
    /// As for [`Object::new`].
    pub(super) unsafe fn create(
        &self,
        kind: Kind,
        create: impl FnOnce(&Runtime, &mut Handle) -> Result<()>,
    ) -> Result<Object> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            Object::new(self.runtime, self.index, kind, |handle| create(self.runtime, handle))
        }
    }

    /// `supports()` and dispatch both ask here.
    fn unit_for(&self, workload: Workload, needs_general: bool) -> Result<&BuiltUnit> {
        let (wanted, is_cached) = (workload.dtype.name(), workload.cache.is_some());
        let own_fp8 = || Family::of(&self.info.arch)?.fp8.as_ref().map(|fp8| fp8.dtype);
        let built = self.find(|unit| match unit {
            Unit::Attention { dtype, head_dim, general } => {
                !is_cached && dtype == wanted && workload.fits(head_dim) && general >= needs_general
            }
            Unit::Decode { dtype, head_dim, .. } => {
                is_cached && !workload.is_latent && dtype == wanted && workload.fits(head_dim)
            }
            Unit::Latent { dtype } => workload.is_latent && dtype == wanted,
            Unit::Fp8 { head_dim } => workload.fits(head_dim) && own_fp8() == Some(wanted),
            Unit::FiveProducts { .. } | Unit::Sparse { .. } | Unit::Utility(_) => false,
        })?;
        // Every family has the other dtypes.
        let DeviceInfo { id, arch, .. } = &self.info;
        built.ok_or_else(|| match own_fp8() {
            Some(own) => Error::unsupported(
                *id,
                format!("the fp8 instructions of {arch} take {own}, not {wanted}"),
                format!(
                    "convert the values of q, k and v to {own}; the same bits mean other numbers"
                ),
            ),
            None => Error::no_fp8_forward(*id, arch),
        })
    }

    fn load<'a>(&self, built: &'a BuiltUnit) -> Result<&'a [Kernel]> {
        built.kernels(self.runtime, self.index, &self.info)
    }

    fn find(&self, fits: impl Fn(Unit) -> bool) -> Result<Option<&BuiltUnit>> {
        Ok(self.units.as_ref().map_err(Error::clone)?.iter().find(|built| fits(built.unit)))
    }
}
