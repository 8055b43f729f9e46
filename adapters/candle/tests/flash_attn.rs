//! The functions of `candle-flash-attn`, against candle's unfused attention.

mod common;

use candle_core::{Device, Result, Tensor};
use common::{assert_close, wave};
use flash_attn_hip_candle as candle_flash_attn;

const SCALE: f32 = 0.3;
const WINDOW: [Option<usize>; 2] = [Some(4), Some(1)];
const CAUSAL: [Option<usize>; 2] = [None, Some(0)];
/// The starts of two packed sequences.
const STARTS: [[u32; 3]; 2] = [[0, 3, 10], [0, 5, 23]];

/// For one sequence, `(seq, heads, dim)`.
fn unfused(
    [q, k, v]: [&Tensor; 3],
    window: [Option<usize>; 2],
    slopes: [f32; 2],
    cap: f64,
    ranges: &[[i32; 2]],
) -> Result<Tensor> {
    let (queries, keys) = (q.dim(0)?, k.dim(0)?);
    let [q, k, v] = [q, k, v].map(|x| x.transpose(0, 1).unwrap().contiguous().unwrap());
    let scores = (q.matmul(&k.t()?)? * f64::from(SCALE))?;
    let scores = if cap > 0.0 { ((scores / cap)?.tanh()? * cap)? } else { scores };
    let [left, right] = window.map(|keys| keys.map_or(f32::INFINITY, |x| x as f32));
    let added = (0..2 * queries * keys).map(|n| {
        let (head, query, key) = (n / keys / queries, n / keys % queries, n % keys);
        let distance = (key + queries) as f32 - (query + keys) as f32;
        let both = [query + keys - queries, key].map(|position| position as i32);
        let holds_both = |&[start, end]: &[i32; 2]| both.iter().all(|x| (start..end).contains(x));
        let is_seen = (-left..=right).contains(&distance) || ranges.iter().any(holds_both);
        if is_seen { -slopes[head] * distance.abs() } else { f32::NEG_INFINITY }
    });
    let added = Tensor::from_iter(added, &Device::Cpu)?.reshape((2, queries, keys))?;
    candle_nn::ops::softmax_last_dim(&(scores + added)?)?.matmul(&v)?.transpose(0, 1)
}

fn inputs() -> [Tensor; 3] {
    [wave(&[10, 2, 8]), (wave(&[23, 2, 8]) * 2.0).unwrap(), wave(&[23, 2, 8]).cos().unwrap()]
}

fn unfused_packed(
    window: [Option<usize>; 2],
    slopes: [f32; 2],
    cap: f64,
    ranges: [&[[i32; 2]]; 2],
) -> Result<Tensor> {
    let [q, k, v] = inputs();
    let sequence = |n: usize| {
        let part = |x: &Tensor, [start, end]: [u32; 2]| x.narrow(0, start as _, (end - start) as _);
        let [queries, keys] = STARTS.map(|starts| [starts[n], starts[n + 1]]);
        unfused(
            [&part(&q, queries)?, &part(&k, keys)?, &part(&v, keys)?],
            window,
            slopes,
            cap,
            ranges[n],
        )
    };
    Tensor::cat(&[sequence(0)?, sequence(1)?], 0)
}

#[test]
fn batches() -> Result<()> {
    use candle_flash_attn::*;
    let (plain, [left, right], slopes) = (inputs(), WINDOW, [0.5, 0.25]);
    let [q, k, v] = &plain.each_ref().map(|x| x.unsqueeze(0).unwrap());
    let alibi = &Tensor::new(&slopes, &Device::Cpu)?;
    let softcap =
        |alibi, cap| flash_attn_alibi_windowed_softcap(q, k, v, alibi, SCALE, left, right, cap);
    for (got, window, slopes, cap) in [
        (flash_attn(q, k, v, SCALE, false), [None; 2], [0.0; 2], 0.0),
        (flash_attn(q, k, v, SCALE, true), CAUSAL, [0.0; 2], 0.0),
        (flash_attn_windowed(q, k, v, SCALE, left, right), WINDOW, [0.0; 2], 0.0),
        (flash_attn_alibi(q, k, v, alibi, SCALE, true), CAUSAL, slopes, 0.0),
        (flash_attn_alibi_windowed(q, k, v, alibi, SCALE, left, right), WINDOW, slopes, 0.0),
        (softcap(Some(alibi), 1.5), WINDOW, slopes, 1.5),
        (softcap(None, 0.0), WINDOW, [0.0; 2], 0.0),
    ] {
        assert_close(
            &got?.squeeze(0)?,
            &unfused(plain.each_ref(), window, slopes, cap, &[])?,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn packed_sequences() -> Result<()> {
    use candle_flash_attn::*;
    let ([q, k, v], [left, right], slopes) = (&inputs(), WINDOW, [0.5, 0.25]);
    let [sq, sk] = &STARTS.map(|starts| Tensor::new(&starts, &Device::Cpu).unwrap());
    let alibi = &Tensor::new(&slopes, &Device::Cpu)?;
    let windowed = flash_attn_varlen_windowed(q, k, v, sq, sk, 7, 18, SCALE, left, right);
    let with_alibi =
        flash_attn_varlen_alibi_windowed(q, k, v, alibi, sq, sk, 7, 18, SCALE, left, right);
    let with_softcap = flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi),
        sq,
        sk,
        7,
        18,
        SCALE,
        left,
        right,
        1.5,
    );
    for (got, window, slopes, cap) in [
        (flash_attn_varlen(q, k, v, sq, sk, 7, 18, SCALE, true), CAUSAL, [0.0; 2], 0.0),
        (windowed, WINDOW, [0.0; 2], 0.0),
        (flash_attn_varlen_alibi(q, k, v, alibi, sq, sk, 7, 18, SCALE, true), CAUSAL, slopes, 0.0),
        (with_alibi, WINDOW, slopes, 0.0),
        (with_softcap, WINDOW, slopes, 1.5),
    ] {
        assert_close(&got?, &unfused_packed(window, slopes, cap, [&[]; 2])?, 1e-5);
    }
    let error = flash_attn_varlen(q, k, v, sq, sk, 7, 17, SCALE, true).unwrap_err().to_string();
    assert!(error.contains("`max_seqlen_k`: it is 17, and a sequence has 18 tokens"), "{error}");
    let error = flash_attn_varlen(q, sq, v, sq, sk, 7, 18, SCALE, true).unwrap_err().to_string();
    assert!(error.contains("`k`: its shape is [3]; give it the three axes"), "{error}");
    Ok(())
}

#[test]
fn pages() -> Result<()> {
    let ([q, k, v], [left, right]) = (inputs(), WINDOW);
    let [sq, sk] = &STARTS.map(|starts| Tensor::new(&starts, &Device::Cpu).unwrap());
    // The second sequence is in the first page, and the first in the second.
    let page =
        |x: &Tensor, start, tokens| x.narrow(0, start, tokens)?.pad_with_zeros(0, 0, 32 - tokens);
    let paged = |x| Tensor::stack(&[page(x, 5, 18)?, page(x, 0, 5)?], 0);
    let (k, v, table) = (paged(&k)?, paged(&v)?, Tensor::new(&[[1u32], [0]], &Device::Cpu)?);
    let attend = |ranges, page_size| {
        candle_flash_attn::flash_attn_varlen_paged_windowed(
            &q,
            &k,
            &v,
            sq,
            sk,
            &table,
            ranges,
            7,
            18,
            SCALE,
            left,
            right,
            page_size,
            Some(1.5),
        )
    };
    assert_close(&attend(None, 32)?, &unfused_packed(WINDOW, [0.0; 2], 1.5, [&[]; 2])?, 1e-5);
    // They overlap, are empty, lie before the queries, and pass the end.
    let ranges = [[[0, 4], [-1, -1], [3, 9]], [[2, 14], [1, 5], [13, 17]]];
    let exact = unfused_packed(WINDOW, [0.0; 2], 1.5, [&ranges[0], &ranges[1]])?;
    let ranges = Tensor::new(&ranges, &Device::Cpu)?;
    assert_close(&attend(Some(&ranges), 32)?, &exact, 1e-5);
    for (result, expected) in [
        (
            attend(Some(&table), 32),
            "`mm_prefix_ranges`: it is U32 with the shape [2, 1]; make it I32",
        ),
        (attend(None, 64), "`page_block_size`: it is 64, and `k` has the shape [2, 32, 2, 8]"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}
