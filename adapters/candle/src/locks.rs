//! Holds a call's tensors while a pass reads them, and writes its caches.
//!
//! Each storage is locked once, since a second lock would wait behind a writer that waits for the
//! first. They are locked in the order of their addresses, as candle does, so that two threads
//! never wait for each other.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, Result, Storage, Tensor};
use flash_attn_hip::{TensorView, TensorViewMut};

use crate::shared::{Call, Error, Input};
use crate::storage::{host_view_mut, layout_of, view};
use crate::{NAME, cuda};

/// The tensors that share one storage.
type Users<'a> = Vec<(Input, &'a Tensor)>;

/// The views so far.
struct Views<'a> {
    call: Call<TensorView<'a>>,
    caches: BTreeMap<Input, TensorViewMut<'a>>,
}

type Then<'a> = Box<dyn FnOnce(Views) -> Result<()> + 'a>;

/// Runs `pass` on views of the call's tensors, and of its caches if it has them.
pub fn with_views<T>(
    call: &Call<Tensor>,
    pass: impl FnOnce(&Call<TensorView>, Option<[TensorViewMut; 2]>) -> std::result::Result<T, Error>,
) -> Result<T> {
    let mut result = None;
    let then = Box::new(|Views { call, mut caches }: Views| {
        let caches = caches.remove(&Input::KeyCache).zip(caches.remove(&Input::ValueCache));
        result = Some(pass(&call, caches.map(Into::into))?);
        Ok(())
    });
    let none = Call { tensors: BTreeMap::new(), settings: call.settings };
    lock(&by_storage(call)?, Views { call: none, caches: BTreeMap::new() }, then)?;
    result.ok_or_else(crate::out_of_order)
}

fn by_storage(call: &Call<Tensor>) -> Result<Vec<Users<'_>>> {
    let device = call.tensors[&Input::Query].device();
    let mut storages = BTreeMap::<_, Users>::new();
    for (&input, tensor) in &call.tensors {
        if !tensor.device().same_device(device) {
            return Err(Error::elsewhere(input, tensor.device(), device).into());
        }
        let address = ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
        storages.entry(address).or_default().push((input, tensor));
    }
    for users in storages.values().filter(|users| users.len() > 1) {
        if let Some(place) = users.iter().rposition(|&(input, _)| is_written(input)) {
            let other = users[usize::from(place == 0)].0.name();
            let reason = format!("it shares its storage with `{other}`");
            return Err(
                Error::tensor(users[place].0, reason, "allocate each cache by itself").into()
            );
        }
    }
    Ok(storages.into_values().collect())
}

fn is_written(input: Input) -> bool {
    matches!(input, Input::KeyCache | Input::ValueCache)
}

/// Recursive, because candle lends a storage to write only for the length of a callback.
fn lock(storages: &[Users], views: Views, then: Then) -> Result<()> {
    let Some((users, rest)) = storages.split_first() else { return then(views) };
    let (input, tensor) = users[0];
    if is_written(input) {
        // candle refuses this too, but does not say which tensor it is.
        if tensor.dims().iter().zip(tensor.stride()).any(|(&size, &x)| size > 1 && x == 0) {
            let reason = format!("the strides {:?} repeat its elements", tensor.stride());
            return Err(Error::tensor(input, reason, "make it contiguous").into());
        }
        return tensor.inplace_op1(&Write { input, rest, so_far: Cell::new(Some((views, then))) });
    }
    let storage = tensor.storage_and_layout().0;
    // A new binding, so that the views may borrow from this frame.
    let mut views: Views = views;
    for &(input, tensor) in users {
        views.call.tensors.insert(input, view(input, &storage, tensor.layout())?);
    }
    let result = lock(rest, views, then);
    if let Storage::Cuda(storage) = &*storage {
        cuda::record_read(storage);
    }
    result
}

struct Write<'a> {
    input: Input,
    rest: &'a [Users<'a>],
    so_far: Cell<Option<(Views<'a>, Then<'a>)>>,
}

impl Write<'_> {
    fn go_on(&self, cache: TensorViewMut) -> Result<()> {
        let (views, then) = self.so_far.take().ok_or_else(crate::out_of_order)?;
        let mut views: Views = views;
        views.caches.insert(self.input, cache);
        lock(self.rest, views, then)
    }
}

impl InplaceOp1 for Write<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.go_on(host_view_mut(self.input, storage, layout)?)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        let result = self.go_on(cuda::view_mut(self.input, storage, layout_of(layout))?);
        cuda::record_write(storage);
        result
    }
}
