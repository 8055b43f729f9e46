//! Hands a call to the library.

use flash_attn_hip::{
    Append, Attention, Backward, BlockLists, CacheLayout, Dropout, Forward, KeyValuePhase, Partial,
    Pass, QueryPhase, Result, Rotary, Saved, Stream, TensorView, TensorViewMut, merge,
};

use crate::call::{BLOCK_SIZE, Call, Kind};
use crate::tensor::Described;

impl Call {
    /// Makes the call, or without `launches` only asks for its workspace.
    ///
    /// # Safety
    ///
    /// Each buffer's `address` must be that of memory on the device that holds its tensors.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        address: impl Fn(usize) -> *mut u8,
        launches: bool,
    ) -> Result<()> {
        let device = stream.device().id();
        let (mut inputs, mut results) = (Vec::new(), Vec::new());
        for tensor @ Described { name, dtype, shape, strides, .. } in &self.tensors {
            let data = address(tensor.buffer).wrapping_add(tensor.origin()).cast();
            // SAFETY: the caller's promise. The library refuses results that overlap.
            unsafe {
                if tensor.is_result {
                    results.push((
                        *name,
                        TensorViewMut::from_raw(device, data, *dtype, shape, strides)?,
                    ));
                } else {
                    inputs
                        .push((*name, TensorView::from_raw(device, data, *dtype, shape, strides)?));
                }
            }
        }
        self.dispatch(stream, &Named(inputs), &mut Named(results), launches)
    }

    fn dispatch<'a>(
        &self,
        stream: &Stream,
        x: &Named<TensorView<'a>>,
        results: &mut Named<TensorViewMut<'a>>,
        launches: bool,
    ) -> Result<()> {
        fn run(call: Attention, stream: &Stream, pass: impl Pass, launches: bool) -> Result<()> {
            if launches {
                call.run(stream, pass)
            } else {
                call.workspace_size(stream, &pass).map(drop)
            }
        }
        let mut forward = || {
            let pass = Forward::new(results.take("out"));
            results.apply(pass, [("lse", Forward::lse), ("state", Forward::state)])
        };
        let saved = || {
            let saved = Saved::new(x.get("out"), x.get("state"), x.get("dout"));
            x.clone().apply(saved, [("dlse", Saved::dlse)])
        };
        match self.kind {
            Kind::Forward | Kind::Cached => run(self.attention(x), stream, forward(), launches),
            Kind::Append => {
                let forward = forward();
                let pass = Append::new(results.take("k_cache"), results.take("v_cache"), forward);
                run(self.attention(x), stream, pass, launches)
            }
            Kind::Backward => {
                let [dq, dk, dv] = ["dq", "dk", "dv"].map(|name| results.take(name));
                let options =
                    [("dbias", Backward::dbias as fn(_, _) -> _), ("dsinks", Backward::dsinks)];
                let pass = results.apply(Backward::new(saved(), dq, dk, dv), options);
                run(self.attention(x), stream, pass, launches)
            }
            Kind::QueryPhase => {
                let pass = QueryPhase::new(saved(), results.take("dq"), results.take("row_terms"));
                let pass = results.apply(pass, [("mean_key", QueryPhase::partial_keys)]);
                run(self.attention(x), stream, pass, launches)
            }
            Kind::KeyValuePhase => {
                let [state, dout, row_terms] =
                    ["state", "dout", "row_terms"].map(|name| x.get(name));
                let pass = KeyValuePhase::new(
                    state,
                    dout,
                    row_terms,
                    results.take("dk"),
                    results.take("dv"),
                );
                let pass = results.apply(
                    pass,
                    [("dbias", KeyValuePhase::dbias), ("dsinks", KeyValuePhase::dsinks)],
                );
                run(self.attention(x), stream, pass, launches)
            }
            Kind::Merge => {
                let part =
                    Partial::with_state(&self.attention(x), x.get("part"), x.get("part_state"));
                merge(stream, &[part.clone(), part], forward())
            }
            Kind::DropoutMask => self
                .dropout(x, self.dropout.unwrap_or(0.5))
                .write_mask(stream, results.take("kept")),
        }
    }

    fn dropout<'a>(&self, x: &Named<TensorView<'a>>, probability: f32) -> Dropout<'a> {
        x.find("seed")
            .map_or(Dropout::new(probability, 1), |seed| Dropout::with_seed_in(probability, seed))
    }

    fn attention<'a>(&self, x: &Named<TensorView<'a>>) -> Attention<'a> {
        let mut call = Attention::new(x.get("q"), x.get("k"), x.get("v"))
            .causal(self.is_causal)
            .window(self.window[0], self.window[1])
            .alignment(self.alignment);
        call = self.scale.into_iter().fold(call, Attention::scale);
        call = self.softcap.into_iter().fold(call, Attention::softcap);
        call = self.dropout.into_iter().fold(call, |call, p| call.dropout(self.dropout(x, p)));
        if let Some(starts) = x.find("cu_seqlens_q") {
            call = call.packed(starts, x.get("cu_seqlens_k"));
        }
        if let Some(offsets) = x.find("block_offsets") {
            let lists = BlockLists::new(BLOCK_SIZE, offsets, x.get("block_indices"));
            call = call.block_lists(lists.partial(x.get("mask_indices"), x.get("bit_masks")));
        }
        if matches!(self.kind, Kind::Cached | Kind::Append) {
            let mut layout =
                self.length.into_iter().fold(CacheLayout::new(), CacheLayout::common_length);
            layout = self.splits.into_iter().fold(layout, CacheLayout::max_splits);
            if let Some(cos) = x.find("cos") {
                layout = layout.rotary(Rotary::halves(cos, x.get("sin")));
            }
            call = call.cached(x.clone().apply(
                layout,
                [
                    ("lengths", CacheLayout::lengths),
                    ("left_padding", CacheLayout::left_padding),
                    ("batch_indices", CacheLayout::batch_indices),
                    ("block_table", CacheLayout::block_table),
                ],
            ));
        }
        x.clone().apply(
            call,
            [
                ("alibi", Attention::alibi),
                ("bias", Attention::bias),
                ("mask", Attention::mask),
                ("sinks", Attention::sinks),
                ("used_queries", Attention::used_queries),
                ("used_keys", Attention::used_keys),
                ("k_descale", Attention::k_descale),
            ],
        )
    }
}

#[derive(Clone)]
struct Named<View>(Vec<(&'static str, View)>);

type Setter<T, View> = (&'static str, fn(T, View) -> T);

impl<View> Named<View> {
    fn try_take(&mut self, name: &str) -> Option<View> {
        self.0.iter().position(|(own, _)| *own == name).map(|index| self.0.remove(index).1)
    }

    fn take(&mut self, name: &str) -> View {
        self.try_take(name).unwrap()
    }

    /// Sets the options that there are tensors for.
    fn apply<T, const N: usize>(&mut self, target: T, setters: [Setter<T, View>; N]) -> T {
        setters
            .into_iter()
            .fold(target, |target, (name, set)| self.try_take(name).into_iter().fold(target, set))
    }
}

impl<View: Clone> Named<View> {
    fn find(&self, name: &str) -> Option<View> {
        self.clone().try_take(name)
    }

    fn get(&self, name: &str) -> View {
        self.find(name).unwrap()
    }
}
