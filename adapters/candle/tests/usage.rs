//! Memory, the graph, and what is refused.

mod common;

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var};
use common::values;
use flash_attn_hip_candle::Attention;

fn wave(shape: [usize; 4]) -> Tensor {
    common::wave(&shape)
}

fn variable(shape: [usize; 4]) -> Var {
    Var::from_tensor(&wave(shape)).unwrap()
}

fn gradient(loss: &Tensor, of: &Var) -> Vec<f32> {
    values(loss.backward().unwrap().get(of).unwrap())
}

#[test]
fn nothing_as_large_as_a_tensor_is_allocated_but_the_output() {
    let stacked = variable([256, 6, 32, 64]);
    let [q, k, v] =
        [0, 2, 4].map(|head| stacked.narrow(1, head, 2).unwrap().transpose(1, 2).unwrap());
    let counted =
        allocation_counter::measure(|| drop(Attention::new(&q, &k, &v).forward().unwrap()));
    let tensors = counted.bytes_total as f64 / (4 * q.elem_count()) as f64;
    assert!((1.0..2.0).contains(&tensors), "{tensors}");
}

#[test]
fn one_tensor_may_be_all_three_inputs_and_constants_get_no_gradient() -> Result<()> {
    let (x, constant) = (variable([1, 9, 2, 8]), wave([1, 9, 2, 8]));
    let loss = |[q, k, v]: [&Tensor; 3]| Attention::new(q, k, v).forward()?.sqr()?.sum_all();
    let mut sum = vec![0.0; x.elem_count()];
    for place in 0..3 {
        let loss = loss([0, 1, 2].map(|index| if index == place { &x } else { &constant }))?;
        assert!(loss.backward()?.get(&constant).is_none());
        sum.iter_mut().zip(gradient(&loss, &x)).for_each(|(sum, part)| *sum += part);
    }
    assert!(gradient(&loss([&x; 3])?, &x).iter().zip(sum).all(|(a, b)| (a - b).abs() < 1e-5));
    assert!(!loss([&constant; 3])?.track_op());
    Ok(())
}

#[test]
fn few_queries_without_gradients_are_decoded_unless_the_call_is_batch_invariant() -> Result<()> {
    let (q, keys) = (variable([1, 1, 2, 64]), wave([1, 300, 2, 64]));
    let out = |q: &Tensor, is_invariant| {
        Attention::new(q, &keys, &keys).batch_invariant(is_invariant).forward().map(|x| values(&x))
    };
    let (trained, decoded) = (out(&q, false)?, out(&q.detach(), false)?);
    assert_ne!(decoded, trained);
    assert!(decoded.iter().zip(&trained).all(|(a, b)| (a - b).abs() < 1e-5));
    assert_eq!(out(&q.detach(), true)?, trained);
    Ok(())
}

#[test]
fn threads_may_go_back_through_one_graph_at_once() -> Result<()> {
    let x = variable([1, 9, 2, 8]);
    let (out, lse) = Attention::new(&x, &x, &x).forward_with_lse()?;
    let losses = [out.sum_all()?, lse.sum_all()?, (out.sqr()?.sum_all()? + lse.sum_all()?)?];
    let alone = losses.each_ref().map(|loss| gradient(loss, &x));
    std::thread::scope(|scope| {
        for (loss, alone) in losses.iter().zip(&alone) {
            scope.spawn(|| (0..100).for_each(|_| assert_eq!(gradient(loss, &x), *alone)));
        }
    });
    Ok(())
}

struct WithoutBackward;

impl CustomOp1 for WithoutBackward {
    fn name(&self) -> &'static str {
        "without-backward"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }
}

#[test]
fn a_failed_backward_pass_leaves_nothing_behind() -> Result<()> {
    let x = variable([1, 9, 2, 8]);
    let (out, lse) = Attention::new(&x, &x, &x).forward_with_lse()?;
    let (expected, broken) = (gradient(&out, &x), out.apply_op1(WithoutBackward)?.sum_all()?);
    // In one of the two orders, the failure comes after the step of the log-sum-exp.
    for loss in [(&broken + lse.sum_all()?)?, (lse.sum_all()? + &broken)?] {
        assert!(loss.backward().is_err());
        assert_eq!(gradient(&out, &x), expected);
    }
    Ok(())
}

/// Goes back through another loss in the middle of a traversal, as a `rayon` thread may.
struct Interruption(Tensor);

impl CustomOp1 for Interruption {
    fn name(&self) -> &'static str {
        "interruption"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        WithoutBackward.cpu_fwd(storage, layout)
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.0.backward().map(|_| Some(gradient.clone()))
    }
}

#[test]
fn one_thread_may_go_back_through_one_graph_twice_at_once() -> Result<()> {
    let x = variable([1, 9, 2, 8]);
    let (out, lse) = Attention::new(&x, &x, &x).forward_with_lse()?;
    let (of_out, of_lse) = (out.sum_all()?, lse.sum_all()?);
    let expected = gradient(&(&of_out + &of_lse)?, &x);
    let interrupted = out.apply_op1(Interruption(lse.sqr()?.sum_all()?))?.sum_all()?;
    for loss in [(&interrupted + &of_lse)?, (&of_lse + &interrupted)?] {
        assert_eq!(gradient(&loss, &x), expected);
    }
    Ok(())
}

#[test]
fn empty_tensors_work() -> Result<()> {
    let x = variable([1, 9, 2, 8]);
    let none = x.narrow(1, 9, 0)?;
    assert_eq!(values(&Attention::new(&x, &none, &none).forward()?), [0.0; 9 * 2 * 8]);
    assert_eq!(Attention::new(&none, &x, &x).forward()?.dims(), [1, 0, 2, 8]);
    Ok(())
}

#[test]
fn errors_name_the_argument_the_value_and_the_fix() -> Result<()> {
    let x = wave([1, 9, 2, 8]);
    let plain = || Attention::new(&x, &x, &x);
    let (wide, lengths) = (x.to_dtype(DType::F64)?, Tensor::new(&[10i64], &Device::Cpu)?);
    let huge = wave([1, 1, 1, 1]).broadcast_as((1 << 20, 1 << 20, 1 << 10, 8))?;
    let refusals = [
        (Attention::new(&x, &wide, &x), "`k`: it is F64; make it F16, BF16 or F32"),
        (Attention::new(&x.squeeze(0)?, &x, &x), "`q`: its shape is [9, 2, 8]; give it the four"),
        (plain().used_keys(&lengths), "`used_keys`: it is I64; make it I32 or U32"),
        (plain().used_keys(&lengths.to_dtype(DType::U32)?), "`used_keys`: its entry 0 is 10;"),
        (plain().alibi(&*Var::ones(2, DType::F32, &Device::Cpu)?), "`alibi_slopes`: they get no"),
        (plain().partial_blocks(&x, &x), "`bit_masks`: there are no lists of blocks; also call"),
        (plain().dropout(1.5, 0), "`dropout`: its probability is 1.5; use"),
        (Attention::new(&huge, &huge, &huge), "out of memory for a result of the shape [1048576,"),
    ];
    for (attention, expected) in refusals {
        let error = attention.forward().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}
