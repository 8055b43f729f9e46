//! `check`: the conformance cases on one device.

use clap::builder::{PossibleValue, PossibleValuesParser};
use serde_json::{Map, Value, json};

use crate::cli::console::{Console, cell};
use crate::cli::device::{self, DeviceFlag};
use crate::cli::failure::{Failure, Result};
use crate::cli::pool;
use crate::conformance::{
    BIAS_LIMIT, Case, ELEMENTS_FOR_BIAS, Measurement, Quantity, Unit, Verdict,
};

const EXAMPLES: &str = "\
Examples:
  flash-attn-hip check
  flash-attn-hip check --quick
  flash-attn-hip check --device hip:1 --only key-offset,small-gradient";

/// The results of a plain call. The others get a line each.
const COLUMNS: usize = 4;

/// Compare a device with float64 attention, on inputs built to expose known faults
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Run only these cases [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = case_names())]
    only: Vec<String>,

    /// Run a few cases, in one dtype each, that still reach every kind of kernel
    #[arg(long, conflicts_with = "only")]
    quick: bool,

    #[command(flatten)]
    device: DeviceFlag,
}

pub fn main(args: &Args, console: &Console) -> Result<()> {
    let mut cases = if args.quick { Case::quick() } else { Case::all() };
    cases.retain(|case| args.only.is_empty() || args.only.iter().any(|name| name == case.name));
    pool::start(None)?;
    let stream = args.device.open()?;
    let info = stream.device().info();
    // A case that is asked for by name must run.
    let (cases, left_out): (Vec<_>, Vec<_>) = cases
        .into_iter()
        .partition(|case| !args.only.is_empty() || case.dtypes_on(stream.device()).is_ok());
    cases.iter().try_for_each(|case| case.dtypes_on(stream.device()).map(drop))?;

    console.text(format_args!("Device: {}\n", device::describe(&info)))?;
    let titles = Quantity::ALL.map(|quantity| format!("{} ", quantity.name()));
    console.text(row("", "case", "dtype", &titles, "limit ", "bias"))?;
    console.start_progress(cases.len());
    let mut results = Vec::new();
    for case in &cases {
        for verdict in console.step(case.name, || case.run(&stream))? {
            print_verdict(console, case, &verdict)?;
            results.push((case, verdict));
        }
    }

    let failed = failed_cases(&results);
    print_legend(console)?;
    for Case { name, .. } in &left_out {
        console.text(format_args!("This device has no kernels for {name}."))?;
    }
    console.text(format_args!("{} of {} cases pass.", cases.len() - failed.len(), cases.len()))?;
    console.json(&json!({
        "device": device::to_json(&info),
        "passed": failed.is_empty(),
        "skipped": left_out.iter().map(|case| case.name).collect::<Vec<_>>(),
        "results": results.iter().map(to_json).collect::<Vec<_>>(),
    }))?;
    match failed.as_slice() {
        [] => Ok(()),
        names => Err(Failure::Check(format!("{} fails {}", info.id, names.join(",")))),
    }
}

/// The cases that failed in any dtype.
fn failed_cases(results: &[(&Case, Verdict)]) -> Vec<&'static str> {
    let failed = results.iter().filter(|(_, verdict)| !verdict.passed());
    let mut names: Vec<_> = failed.map(|(case, _)| case.name).collect();
    names.dedup();
    names
}

fn case_names() -> PossibleValuesParser {
    let describe =
        |case: Case| PossibleValue::new(case.name).help(format!("looks for {}", case.catches));
    Case::all().into_iter().map(describe).into()
}

fn row(
    status: &str,
    case: &str,
    dtype: &str,
    errors: &[String],
    limit: &str,
    bias: &str,
) -> String {
    let errors = errors.iter().map(String::as_str).chain(["- "; COLUMNS]);
    let errors: String = errors.take(COLUMNS).map(|error| format!(" {error:>8}")).collect();
    format!("{status:4} {case:19} {dtype:5}{errors} {limit:>6} {bias:>9}")
}

fn print_verdict(console: &Console, case: &Case, verdict: &Verdict) -> Result<()> {
    let measurements = &verdict.measurements;
    let mark = |unit| if unit == Unit::Epsilons { '*' } else { ' ' };
    let errors: Vec<_> =
        measurements.iter().map(|m| format!("{}{}", m.unit.show(m.error), mark(m.unit))).collect();
    let limit = match measurements.iter().find(|m| m.unit != Unit::Epsilons) {
        Some(Measurement { unit: Unit::Relative, limit, .. }) => format!("{limit:e} "),
        Some(Measurement { limit, .. }) => format!("{limit} "),
        None => format!("{:.0}*", measurements[0].limit),
    };
    let bias =
        measurements.iter().filter_map(|m| m.bias).max_by(|a, b| a.abs().total_cmp(&b.abs()));
    let bias = cell(bias, |bias| format!("{bias:+.5}"));
    let dtype = if verdict.dtype.is_fp8() { "fp8" } else { verdict.dtype.name() };
    let status = if verdict.passed() { "ok" } else { "FAIL" };
    console.text(row(status, case.name, dtype, &errors, &limit, &bias))?;
    for (measurement, error) in measurements.iter().zip(&errors).skip(COLUMNS) {
        console.text(format_args!("{:24} {:>6}{error:>8}", "", measurement.quantity.name()))?;
    }

    if !verdict.passed() {
        verdict.faults.iter().try_for_each(|fault| console.text(format_args!("       {fault}")))?;
        console.text(format_args!("       This case looks for {}.", case.catches))?;
    }
    Ok(())
}

fn print_legend(console: &Console) -> Result<()> {
    console.text(format_args!(
        "
Errors:  the worst head's, in floors (1 is the exact answer rounded once); relative in fp32 and fp8.
         Small heads count together, as one head, and each of their elements has a bound too.
      *  a small or cancelling result: its worst element, in epsilons of its absolute terms.
Bias:    the largest <got, exact> / <exact, exact> - 1. It must be within {BIAS_LIMIT} for random
         inputs with {ELEMENTS_FOR_BIAS} elements or more.
Each case also checks the LSE, and that a second run gives the same bits."
    ))?;
    console.text("")
}

fn to_json((case, verdict): &(&Case, Verdict)) -> Value {
    let tensors = verdict.measurements.iter().map(|measurement| {
        let Measurement { quantity, unit, error, limit, bias } = measurement;
        let fields = json!({ "error": error, "limit": limit, "unit": unit.name(), "bias": bias });
        (quantity.name().into(), fields)
    });
    json!({
        "case": case.name,
        "catches": case.catches,
        "dtype": verdict.dtype.name(),
        "passed": verdict.passed(),
        "faults": verdict.faults,
        "tensors": tensors.collect::<Map<_, _>>(),
    })
}

#[cfg(test)]
mod tests {
    use crate::{Device, Stream};

    use super::*;

    #[test]
    fn a_case_fails_once_however_many_of_its_dtypes_do() {
        let stream = Stream::new(&Device::cpu()).unwrap();
        let cases = ["one-query", "one-key", "head-dim-1"].map(|name| Case::named(name).unwrap());
        let mut results = Vec::new();
        for (case, faulty_dtypes) in cases.iter().zip([1, 0, 3]) {
            let mut verdicts = case.run(&stream).unwrap();
            for verdict in &mut verdicts[..faulty_dtypes] {
                verdict.faults.push("dq holds NaN".into());
            }
            results.extend(verdicts.into_iter().map(|verdict| (case, verdict)));
        }
        assert_eq!(failed_cases(&results), ["one-query", "head-dim-1"]);
    }
}
