//! The table and the JSON of `bench`.

use std::time::Duration;

use serde_json::{Value, json};

use super::accuracy::Accuracy;
use super::args::PassFlag;
use super::decode::DecodeRow;
use super::fused::CHECKED_QUERIES;
use super::{Args, Cost, Pass};
use crate::cli::console::{Console, cell};
use crate::cli::device;
use crate::cli::failure::{Failure, Result};
use crate::conformance::Shape;
use crate::cpu::Peak;
use crate::{DType, DeviceId, DeviceInfo};

pub struct Row {
    pub shape: Shape,
    pub dtype: DType,
    pub pass: Pass,
    /// Which backward pass ran, on a GPU.
    pub backward: Option<&'static str>,
    pub cost: Cost,
    pub accuracy: Accuracy,
    pub unfused: Option<Cost>,
}

/// One cell of a row, under its title.
struct Column {
    title: &'static str,
    width: usize,
    value: String,
}

fn column(title: &'static str, width: usize, value: impl ToString) -> Column {
    Column { title, width, value: value.to_string() }
}

/// Prints each row as it is measured.
pub struct Report<'a> {
    console: &'a Console,
    device: DeviceInfo,
    args: &'a Args,
    /// On the CPU, one for each instruction that the rows run on.
    peaks: Vec<Peak>,
    rows: Vec<Row>,
    decode_rows: Vec<DecodeRow>,
}

impl<'a> Report<'a> {
    pub fn new(console: &'a Console, device: DeviceInfo, args: &'a Args, dtypes: &[DType]) -> Self {
        let mut peaks: Vec<Peak> = Vec::new();
        let has_peaks = device.id == DeviceId::Cpu && !args.passes().is_empty();
        for &dtype in dtypes.iter().filter(|_| has_peaks) {
            if peaks.iter().all(|peak| peak.instruction != Peak::instruction_for(dtype)) {
                peaks.push(Peak::measure(dtype));
            }
        }
        Self { console, device, args, peaks, rows: Vec::new(), decode_rows: Vec::new() }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.rows.is_empty() {
            self.print_setting(row.shape)?;
        }
        self.print_row(&self.columns(&row), self.rows.is_empty())?;
        self.rows.push(row);
        Ok(())
    }

    pub fn add_decode(&mut self, row: DecodeRow) -> Result<()> {
        if self.decode_rows.is_empty() {
            self.print_decode_setting(row.shape)?;
        }
        self.print_row(&self.decode_columns(&row), self.decode_rows.is_empty())?;
        self.decode_rows.push(row);
        Ok(())
    }

    /// Ends the report, and only then fails if a result was wrong.
    pub fn finish(self) -> Result<()> {
        if self.args.has_baseline() && self.rows.iter().any(|row| row.unfused.is_none()) {
            self.console
                .text("\nUnfused attention is skipped where it is too slow or too large.")?;
        }
        if !self.args.no_baseline && !self.args.has_baseline() && !self.rows.is_empty() {
            self.console.text("\nUnfused attention is timed only for plain and causal calls.")?;
        }
        if !self.args.no_error && !self.args.has_error() {
            self.console.text("\nThe error is not measured with dropout.")?;
        }
        self.console.json(&self.to_json())?;
        self.verdict()
    }

    fn verdict(&self) -> Result<()> {
        let rows = self.rows.iter().map(|x| (x.accuracy, x.dtype, x.pass.name(), x.shape));
        let steps = self.decode_rows.iter().map(|x| (x.accuracy, x.dtype, "decode", x.shape));
        let faults = rows.chain(steps).filter_map(|(accuracy, dtype, pass, shape)| {
            Some(format!("{}: {dtype} {pass}, {shape}\n", accuracy.fault()?))
        });
        match faults.collect::<String>() {
            faults if faults.is_empty() => Ok(()),
            faults => Err(Failure::Check(faults + "Run `flash-attn-hip check`, and report both.")),
        }
    }

    fn print_device(&self) -> Result<()> {
        self.console.text(format_args!("Device:   {}", device::describe(&self.device)))?;
        if device::is_simulated(&self.device) {
            self.console
                .text("          The times are the simulator's. They say nothing about a GPU.")?;
        }
        Ok(())
    }

    fn print_setting(&self, Shape { batch, heads, kv_heads, .. }: Shape) -> Result<()> {
        let Self { console, device, args, .. } = self;
        let variant = args.variant.describe();
        self.print_device()?;
        console.text(format_args!(
            "Shape:    batch {batch}, heads {heads}, key heads {kv_heads}, {variant}"
        ))?;
        for Peak { instruction, operations_per_second } in &self.peaks {
            let speed = three_digits(operations_per_second / 1e12);
            console
                .text(format_args!("Peak:     {speed} TFLOP/s of nothing but the {instruction}"))?;
        }
        if args.has_baseline() {
            let place = if device.id == DeviceId::Cpu { "the CPU" } else { "the CPU, not the GPU" };
            let threads = rayon::current_num_threads();
            console.text(format_args!(
                "Unfused:  stored scores and ndarray's matrix product, in fp32, on {place} \
                 (threads: {threads})"
            ))?;
        }
        if args.has_error() {
            let end = if args.variant.flags.top_left { "first" } else { "last" };
            console.text(format_args!(
                "Error:    relative L2 against float64, of out or dq, over the {end} \
                 {CHECKED_QUERIES} queries of the last head"
            ))?;
        }
        console.text("")
    }

    fn print_decode_setting(&self, Shape { batch, heads, kv_heads, .. }: Shape) -> Result<()> {
        if self.rows.is_empty() {
            self.print_device()?
        } else {
            self.console.text("")?
        }
        let pages =
            self.args.cache.page_size.map_or("no pages".into(), |n| format!("pages of {n}"));
        let latent = if self.args.cache.latent { "latent, " } else { "" };
        let top_k = self.args.cache.top_k.map_or(String::new(), |k| format!("top {k}, "));
        let variant = self.args.variant.describe();
        self.console.text(format_args!(
            "Decoding: {latent}{top_k}batch {batch}, heads {heads}, key heads {kv_heads}, {pages}, {variant}\n"
        ))
    }

    fn columns(&self, row: &Row) -> Vec<Column> {
        let mebibytes = |cost: Cost| format!("{:.1}", cost.bytes as f64 / f64::from(1 << 20));
        let mut columns = vec![
            column("queries", 7, row.shape.queries),
            column("keys", 6, row.shape.keys),
            column("dim", 4, row.shape.head_dim),
            column("dtype", 6, row.dtype),
            column("pass", 9, row.pass.name()),
            column("ms", 10, milliseconds(row.cost.time)),
            column("TFLOP/s", 9, cell(self.teraflops(row), three_digits)),
        ];
        if let Some(share) = self.share_of_peak(row) {
            columns.push(column("of peak", 8, format!("{:.0}%", 100.0 * share)));
        }
        columns.push(column("MiB", 8, mebibytes(row.cost)));
        columns.extend(self.error_column(row.accuracy));
        if self.args.has_baseline() {
            let speed_up = if self.device.id == DeviceId::Cpu { "speed-up" } else { "over CPU" };
            columns.extend([
                column("unfused ms", 11, cell(row.unfused, |cost| milliseconds(cost.time))),
                column("unfused MiB", 12, cell(row.unfused, mebibytes)),
                column(speed_up, 9, cell(self.speed_up(row), |factor| three_digits(factor) + "x")),
            ]);
        }
        if self.device.id != DeviceId::Cpu && self.args.has(PassFlag::Backward) {
            columns.push(column("algorithm", 14, row.backward.unwrap_or("-")));
        }
        columns
    }

    fn decode_columns(&self, row: &DecodeRow) -> Vec<Column> {
        let mut columns = vec![
            column("keys", 7, row.shape.keys),
            column("dim", 4, row.shape.head_dim),
            column("dtype", 6, row.dtype),
            column("cache", 13, row.cache_dtype),
            column("pass", 7, "decode"),
            column("ms", 10, milliseconds(row.time)),
            column("GB/s", 9, cell(self.gigabytes_per_second(row), three_digits)),
        ];
        columns.extend(self.error_column(row.accuracy));
        columns
    }

    fn error_column(&self, Accuracy { error, .. }: Accuracy) -> Option<Column> {
        self.args.has_error().then(|| column("error", 8, cell(error, |x| format!("{x:.1e}"))))
    }

    fn print_row(&self, columns: &[Column], with_titles: bool) -> Result<()> {
        let print = |text: fn(&Column) -> &str| {
            let cells: Vec<_> =
                columns.iter().map(|x| format!("{:>1$}", text(x), x.width)).collect();
            self.console.text(cells.join(" "))
        };
        if with_titles {
            print(|column| column.title)?;
        }
        print(|column| &column.value)
    }

    /// The time to work out speeds from. A simulator's must not pass for a GPU's.
    fn real_time(&self, row: &Row) -> Option<Duration> {
        (!device::is_simulated(&self.device)).then_some(row.cost.time)
    }

    fn teraflops(&self, row: &Row) -> Option<f64> {
        Some(
            row.pass.operations(row.shape, &self.args.variant)
                / self.real_time(row)?.as_secs_f64()
                / 1e12,
        )
    }

    fn peak_teraflops(&self, row: &Row) -> Option<f64> {
        let peak = self.peaks.iter().find(|x| x.instruction == Peak::instruction_for(row.dtype))?;
        Some(peak.operations_per_second / 1e12)
    }

    fn share_of_peak(&self, row: &Row) -> Option<f64> {
        Some(self.teraflops(row)? / self.peak_teraflops(row)?)
    }

    fn gigabytes_per_second(&self, row: &DecodeRow) -> Option<f64> {
        (!device::is_simulated(&self.device)).then(|| row.bytes_read / row.time.as_secs_f64() / 1e9)
    }

    fn speed_up(&self, row: &Row) -> Option<f64> {
        Some(row.unfused?.time.div_duration_f64(self.real_time(row)?))
    }

    fn to_json(&self) -> Value {
        let results: Vec<_> = self.rows.iter().map(|row| self.row_to_json(row)).collect();
        let decode: Vec<_> = self.decode_rows.iter().map(|row| self.decode_to_json(row)).collect();
        json!({
            "device": device::to_json(&self.device),
            "threads": rayon::current_num_threads(),
            "results": results,
            "decode": decode,
        })
    }

    fn row_to_json(&self, row: &Row) -> Value {
        let unfused = row.unfused.map(|cost| {
            json!({
                "seconds": cost.time.as_secs_f64(),
                "memory_bytes": cost.bytes,
                "speedup": self.speed_up(row),
            })
        });
        let figures = json!({
            "dtype": row.dtype.name(),
            "pass": row.pass.name(),
            "backward": row.backward,
            "seconds": row.cost.time.as_secs_f64(),
            "tflops": self.teraflops(row),
            "peak_tflops": self.peak_teraflops(row),
            "share_of_peak": self.share_of_peak(row),
            "memory_bytes": row.cost.bytes,
            "error": row.accuracy.error,
            "fault": row.accuracy.fault(),
            "unfused": unfused,
        });
        self.with_setting(figures, row.shape)
    }

    fn decode_to_json(&self, row: &DecodeRow) -> Value {
        let figures = json!({
            "dtype": row.dtype.name(),
            "cache_dtype": row.cache_dtype.name(),
            "page_size": self.args.cache.page_size,
            "latent": self.args.cache.latent,
            "top_k": self.args.cache.top_k,
            "pass": "decode",
            "seconds": row.time.as_secs_f64(),
            "gigabytes_per_second": self.gigabytes_per_second(row),
            "error": row.accuracy.error,
            "fault": row.accuracy.fault(),
        });
        self.with_setting(figures, row.shape)
    }

    fn with_setting(&self, mut result: Value, shape: Shape) -> Value {
        let sizes = [
            ("batch", shape.batch),
            ("seq", shape.queries),
            ("kv_seq", shape.keys),
            ("heads", shape.heads),
            ("kv_heads", shape.kv_heads),
            ("head_dim", shape.head_dim),
            ("value_dim", self.args.value_dim(shape.head_dim)),
        ];
        let setting = sizes
            .map(|(key, size)| (key, size.into()))
            .into_iter()
            .chain(self.args.variant.to_json());
        setting.for_each(|(key, value)| result[key] = value);
        result
    }
}

fn milliseconds(time: Duration) -> String {
    format!("{:.3}", time.as_secs_f64() * 1e3)
}

/// Speeds run from one core's to a large GPU's, so no fixed number of decimals suits them.
fn three_digits(x: f64) -> String {
    let decimals = (2.0 - x.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{x:.decimals$}")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Device;
    use crate::cli::{Cli, Command};

    #[test]
    fn wrong_results_fail_the_run_and_keep_their_rows() {
        let Command::Bench(args) = Cli::parse_from(["", "bench"]).command else { unreachable!() };
        let (console, shape, dtype) = (Console::new(true), Shape::new(1, 2, 4), DType::F16);
        let (pass, time) = (Pass::Forward, Duration::from_millis(1));
        let row = |heads_differ| {
            let accuracy = Accuracy { error: Some(1e-4), heads_differ };
            Row {
                shape,
                dtype,
                pass,
                backward: None,
                cost: Cost { time, bytes: 1 },
                accuracy,
                unfused: None,
            }
        };
        let mut report = Report::new(&console, Device::cpu().info(), &args, &[]);
        report.add(row(false)).unwrap();
        report.verdict().unwrap();

        report.add(row(true)).unwrap();
        let accuracy = Accuracy { error: Some(f64::NAN), heads_differ: false };
        let step = DecodeRow { shape, dtype, cache_dtype: dtype, time, bytes_read: 1.0, accuracy };
        report.add_decode(step).unwrap();
        let Err(Failure::Check(message)) = report.verdict() else { panic!("it has passed") };
        assert!(message.contains("unequal results: fp16 forward"), "{message}");
        assert!(message.contains("not finite: fp16 decode"), "{message}");
        let json = report.to_json();
        assert_eq!(json["results"][0]["fault"], Value::Null);
        assert_eq!(json["results"][1]["fault"], "heads with equal inputs got unequal results");
        assert_eq!(json["decode"][0]["fault"], "the results are not finite");
    }
}
