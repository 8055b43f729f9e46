//! The loss curves as an SVG.

use std::error::Error;
use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const REFERENCE: RGBColor = RGBColor(205, 205, 205);
const PENS: [(RGBColor, u32); 2] = [(RGBColor(230, 159, 0), 3), (RGBColor(0, 80, 160), 1)];

/// The losses, and below them each run's distance from the reference, on its own scale.
pub fn svg(title: &str, reference: &[f64], runs: &[(&str, Vec<f64>)]) -> Result<String> {
    // Each curve is thinner than the one below it, so that all show where they coincide.
    let style = REFERENCE.stroke_width(7);
    let mut losses = vec![Line { name: "float64 reference", values: reference.into(), style }];
    let mut gaps = Vec::new();
    for ((name, run), (colour, width)) in runs.iter().zip(PENS) {
        losses.push(Line { name, values: run.clone(), style: colour.stroke_width(width) });
        let values = run.iter().zip(reference).map(|(loss, exact)| loss - exact).collect();
        gaps.push(Line { name, values, style: colour.into() });
    }

    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (800, 600)).into_drawing_area();
        page.fill(&WHITE)?;
        let (upper, lower) = page.titled(title, ("sans-serif", 22))?.split_vertically(350);
        draw_panel(&upper, "loss (nats)", &losses)?;
        draw_panel(&lower, "loss minus reference", &gaps)?;
        page.present()?;
    }
    Ok(svg)
}

struct Line<'a> {
    name: &'a str,
    values: Vec<f64>,
    style: ShapeStyle,
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, axis: &str, lines: &[Line]) -> Result<()> {
    let font = ("sans-serif", 16);
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(76)
        .build_cartesian_2d(0..lines[0].values.len(), range(lines))?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.08))
        .label_style(font)
        .y_labels(7)
        .x_desc("step")
        .y_desc(axis)
        .draw()?;
    for &Line { name, ref values, style } in lines {
        chart
            .draw_series(LineSeries::new(values.iter().copied().enumerate(), style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE.mix(0.8));
    Ok(legend.label_font(font).draw()?)
}

/// From zero or below to a little above the largest value.
fn range(lines: &[Line]) -> Range<f64> {
    let values = lines.iter().flat_map(|line| &line.values).filter(|value| value.is_finite());
    let (low, high) = values.fold((0.0, 1e-9), |(low, high), x| (x.min(low), x.max(high)));
    1.1 * low..1.1 * high
}
