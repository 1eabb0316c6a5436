//! The timelines of host and GPU memory, as SVG.

use std::fmt::Write;

use crate::observation::Seconds;
use crate::report::{GpuMemory, MemoryByType, Report};
use crate::units;

const WIDTH: f64 = 1000.0;
const LEFT: f64 = 72.0;
const TOP: f64 = 10.0;
const PLOT_HEIGHT: f64 = 150.0;

struct Curve {
    name: &'static str,
    is_filled: bool,
    /// What the legend shows: a stacked curve's points include those below it.
    latest: u64,
    points: Vec<(Seconds, u64)>,
}

pub fn charts(report: &Report) -> String {
    type Part = fn(MemoryByType) -> u64;
    let host: [(&str, Part, Part); 4] = [
        ("swap", |b| b.swap, |b| b.held()),
        ("shared", |b| b.shared, |b| b.anonymous + b.shared),
        ("anonymous", |b| b.anonymous, |b| b.anonymous),
        ("page cache", |b| b.file, |b| b.file),
    ];
    let host = host.into_iter().filter(|(_, own, _)| report.timeline.iter().any(|point| own(point.bytes) > 0));
    let host = host.map(|(name, own, height)| Curve {
        name,
        is_filled: name != "page cache",
        latest: report.timeline.last().map_or(0, |point| own(point.bytes)),
        points: report.timeline.iter().map(|point| (point.unix_seconds, height(point.bytes))).collect(),
    });
    type Figure = fn(GpuMemory) -> Option<u64>;
    let gpu: [(&str, Figure); 3] = [("used", |b| b.used), ("reserved", |b| b.reserved), ("tensors", |b| b.allocated)];
    let gpu = gpu.into_iter().filter_map(|(name, figure)| {
        let points = report
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.timeline)
            .filter_map(|point| Some((point.unix_seconds, figure(point.bytes)?)));
        let points: Vec<_> = points.collect();
        Some(Curve { name, is_filled: true, latest: points.last()?.1, points })
    });
    let (host, gpu): (Vec<_>, Vec<_>) = (host.collect(), gpu.collect());
    let times = || host.iter().chain(&gpu).flat_map(|curve| &curve.points).map(|point| point.0);
    let span = (times().fold(f64::MAX, f64::min), times().fold(f64::MIN, f64::max));
    chart("Host", &host, span) + &chart("GPU", &gpu, span)
}

fn chart(title: &str, curves: &[Curve], (start, end): (Seconds, Seconds)) -> String {
    let Some(highest) =
        curves.iter().flat_map(|curve| &curve.points).map(|point| point.1).max().filter(|_| end > start)
    else {
        return String::new();
    };
    let step = (highest / 5).next_power_of_two();
    let steps = highest / step + 1;
    let x = |time: Seconds| LEFT + (time - start) / (end - start) * (WIDTH - LEFT);
    let y = |bytes: u64| TOP + PLOT_HEIGHT * (1.0 - bytes as f64 / (steps * step) as f64);
    let class = |curve: &Curve| curve.name.replace(' ', "-");
    let key = |curve: &Curve| {
        format!("<span class=\"key {}\">{} {}</span>", class(curve), curve.name, units::bytes(curve.latest as f64))
    };
    let legend: String = curves
        .iter()
        .filter(|curve| curve.is_filled)
        .rev()
        .chain(curves.iter().filter(|curve| !curve.is_filled))
        .map(key)
        .collect();
    let mut svg = format!(
        "<p><b>{title}</b>{legend}</p>\n<svg viewBox=\"0 0 {WIDTH} {}\" role=\"img\" aria-label=\"{title} memory over time\">\n",
        y(0) + 22.0
    );
    for bytes in (0..=steps).map(|number| number * step) {
        let (y, size) = (y(bytes), units::bytes(bytes as f64));
        let _ = writeln!(
            svg,
            "<path class=\"grid\" d=\"M{LEFT} {y:.1}H{WIDTH}\"/><text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{size}</text>",
            LEFT - 8.0,
            y + 4.0
        );
    }
    for (curve, first) in curves.iter().filter_map(|curve| Some((curve, curve.points.first()?))) {
        let line: Vec<_> =
            curve.points.iter().map(|(time, bytes)| format!("{:.1} {:.1}", x(*time), y(*bytes))).collect();
        let (shape, closing) =
            if curve.is_filled { ("area", format!("V{}H{:.1}Z", y(0), x(first.0))) } else { ("line", String::new()) };
        let _ = writeln!(svg, "<path class=\"{shape} {}\" d=\"M{}{closing}\"/>", class(curve), line.join("L"));
    }
    let ago = |seconds| format!("−{}", units::duration(seconds));
    for (time, anchor, text) in [
        (start, "start", ago(end - start)),
        ((start + end) / 2.0, "middle", ago((end - start) / 2.0)),
        (end, "end", units::date(end)),
    ] {
        let _ =
            writeln!(svg, "<text x=\"{:.1}\" y=\"{}\" text-anchor=\"{anchor}\">{text}</text>", x(time), y(0) + 17.0);
    }
    svg + "</svg>\n"
}
