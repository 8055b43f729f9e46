//! Token after token.

use flash_attn_hip::conformance::download;
use flash_attn_hip::ndarray::{Array4, s};
use flash_attn_hip::reference::Reference;
use flash_attn_hip::{Append, Attention, CacheLayout, DType, Forward, Stream, Tensor};

use crate::{common, indices, nans, normals, on, relative_error};

/// In bf16.
const TWO_FLOORS: f64 = 3.4e-3;

#[test]
fn it_matches_one_causal_pass_paged_or_not() {
    const PROMPT: usize = 27;
    const TOKENS: usize = 36;
    let [q, k, v] =
        [(4, 0), (2, 1), (2, 2)].map(|(heads, seed)| normals([2, TOKENS, heads, 128], seed));
    let exact = Reference::new(q.view(), k.view(), v.view()).unwrap().causal(true).forward().out;
    for device in common::usable_devices() {
        let stream = &Stream::new(&device).unwrap();
        let table = indices(stream, (2, 3), &[4, 0, 6, 2, 5, 1]);
        let layouts =
            [([2, 48], CacheLayout::new()), ([7, 16], CacheLayout::new().block_table(&table))];
        let [plain, paged] = layouts.map(|([pages, slots], layout)| {
            let [mut k_cache, mut v_cache] = [(); 2].map(|()| nans(stream, [pages, slots, 2, 128]));
            let mut outs = Array4::zeros(q.dim());
            for step in std::iter::once(0..PROMPT).chain((PROMPT..TOKENS).map(|n| n..n + 1)) {
                let part = s![.., step.clone(), .., ..];
                let [q, k, v] = [&q, &k, &v].map(|x| on(stream, &x.slice(part)));
                let lengths = indices(stream, 2, &[step.start as i32; 2]);
                let attention = Attention::new(&q, &k, &v)
                    .causal(true)
                    .cached(layout.clone().lengths(&lengths));
                let output = attention.append(stream, &mut k_cache, &mut v_cache).unwrap();
                outs.slice_mut(part).assign(&download(stream, &output.out).unwrap());
            }
            outs
        });
        let decoded = s![.., PROMPT.., .., ..];
        let errors = [
            relative_error(&plain, &exact),
            relative_error(&plain.slice(decoded), &exact.slice(decoded)),
        ];
        assert!(
            errors.iter().all(|&error| error < TWO_FLOORS),
            "{errors:?} on {}",
            common::label(&device)
        );
        assert!(plain == paged, "pages change the bits on {}", common::label(&device));
    }
}

#[test]
fn a_step_with_its_workspace_neither_allocates_nor_waits() {
    let Some(gpu) = common::simulated("gfx950") else { return };
    let stream = &Stream::new(&gpu).unwrap();
    let [q, k, cos] = [[1, 1, 4, 128], [1, 1, 1, 128], [1, 1, 600, 64]]
        .map(|shape| on(stream, &normals(shape, 0)));
    let [mut k_cache, mut v_cache] =
        [1, 2].map(|seed| on(stream, &normals([1, 600, 1, 128], seed)));
    let (mut out, lengths) = (nans(stream, [1, 1, 4, 128]), indices(stream, 1, &[555]));
    let cos = cos.strided(0, &[600, 64], &[64, 1]).unwrap();
    let layout =
        CacheLayout::new().lengths(&lengths).rotary(flash_attn_hip::Rotary::halves(&cos, &cos));
    let attention = Attention::new(&q, &k, &k).cached(layout);
    let pass = Append::new(&mut k_cache, &mut v_cache, Forward::new(&mut out));
    let bytes = attention.workspace_size(stream, &pass).unwrap();
    assert!(bytes > 2 * 4 * 128 * size_of::<f32>(), "the keys are not split");
    let mut workspace = Tensor::zeros(stream, DType::U8, &[bytes]).unwrap();

    let before = common::simulator::blocking_calls();
    attention.run_with_workspace(stream, pass, &mut workspace).unwrap();
    assert_eq!(common::simulator::blocking_calls(), before);
    assert!(download(stream, &out).unwrap().iter().all(|x| x.is_finite()));
}

#[test]
fn without_queries_it_only_appends() {
    for device in common::devices() {
        let stream = &Stream::new(&device).unwrap();
        let (q, new) = (on(stream, &Array4::zeros((1, 0, 2, 8))), normals([1, 3, 2, 8], 0));
        let ([mut k_cache, mut v_cache], k) =
            ([(); 2].map(|()| nans(stream, [1, 4, 2, 8])), on(stream, &new));
        let attention = Attention::new(&q, &k, &k).cached(CacheLayout::new().common_length(1));
        attention.append(stream, &mut k_cache, &mut v_cache).unwrap();
        assert_eq!(download(stream, &v_cache).unwrap().slice(s![.., 1.., .., ..]), new);
    }
}
