//! The timelines of host and GPU memory, as SVG.

use maud::{Markup, html};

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

pub fn charts(report: &Report) -> Markup {
    type Part = fn(MemoryByType) -> u64;
    let host: [(&str, Part, Part); 4] = [
        ("swap", |b| b.swap, |b| b.held()),
        ("shared", |b| b.shared, |b| b.anonymous + b.shared),
        ("anonymous", |b| b.anonymous, |b| b.anonymous),
        ("page cache", |b| b.file, |b| b.file),
    ];
    let host = host
        .into_iter()
        .filter(|(_, own, _)| report.timeline.iter().any(|point| own(point.bytes) > 0));
    let host = host.map(|(name, own, height)| Curve {
        name,
        is_filled: name != "page cache",
        latest: report.timeline.last().map_or(0, |point| own(point.bytes)),
        points: report
            .timeline
            .iter()
            .map(|point| (point.unix_seconds, height(point.bytes)))
            .collect(),
    });
    type Figure = fn(GpuMemory) -> Option<u64>;
    let gpu: [(&str, Figure); 3] = [
        ("used", |b| b.used),
        ("reserved", |b| b.reserved),
        ("tensors", |b| b.allocated),
    ];
    let gpu = gpu.into_iter().filter_map(|(name, figure)| {
        let points = report
            .gpu
            .iter()
            .flat_map(|gpu| &gpu.timeline)
            .filter_map(|point| Some((point.unix_seconds, figure(point.bytes)?)));
        let points: Vec<_> = points.collect();
        Some(Curve {
            name,
            is_filled: true,
            latest: points.last()?.1,
            points,
        })
    });
    let (host, gpu): (Vec<_>, Vec<_>) = (host.collect(), gpu.collect());
    let times = || {
        host.iter()
            .chain(&gpu)
            .flat_map(|curve| &curve.points)
            .map(|point| point.0)
    };
    let span = (
        times().fold(f64::MAX, f64::min),
        times().fold(f64::MIN, f64::max),
    );
    let peak = report
        .peak
        .as_ref()
        .map(|peak| (peak.unix_seconds, peak.bytes));
    let gpu_peak = report
        .gpu
        .as_ref()
        .and_then(|gpu| gpu.peak.as_ref())
        .map(|peak| (peak.unix_seconds, peak.bytes));
    html! { (chart("Host", &host, span, peak)) (chart("GPU", &gpu, span, gpu_peak)) }
}

fn chart(
    title: &str,
    curves: &[Curve],
    (start, end): (Seconds, Seconds),
    peak: Option<(Seconds, u64)>,
) -> Markup {
    let peak = peak
        .map(|(time, bytes)| (time.min(end), bytes))
        .filter(|(time, _)| *time >= start);
    let Some(highest) = curves
        .iter()
        .flat_map(|curve| &curve.points)
        .map(|point| point.1)
        .max()
        .filter(|_| end > start)
    else {
        return Markup::default();
    };
    let highest = peak.map_or(highest, |(_, bytes)| bytes.max(highest));
    let step = (highest / 5).next_power_of_two();
    let steps = highest / step + 1;
    let x = |time: Seconds| LEFT + (time - start) / (end - start) * (WIDTH - LEFT);
    let y = |bytes: u64| TOP + PLOT_HEIGHT * (1.0 - bytes as f64 / (steps * step) as f64);
    let class = |curve: &Curve| curve.name.replace(' ', "-");
    let filled = curves.iter().filter(|curve| curve.is_filled);
    let legend = filled
        .rev()
        .chain(curves.iter().filter(|curve| !curve.is_filled));
    let outline = |curve: &Curve| {
        let (first_time, _) = curve.points.first()?;
        let line: Vec<_> = curve
            .points
            .iter()
            .map(|(time, bytes)| format!("{:.1} {:.1}", x(*time), y(*bytes)))
            .collect();
        let closing = if curve.is_filled {
            format!("V{}H{:.1}Z", y(0), x(*first_time))
        } else {
            String::new()
        };
        Some(format!("M{}{closing}", line.join("L")))
    };
    let ago = |seconds| format!("−{}", units::duration(seconds));
    let times = [
        (start, "start", ago(end - start)),
        ((start + end) / 2.0, "middle", ago((end - start) / 2.0)),
        (end, "end", units::date(end)),
    ];
    html! {
        p {
            b { (title) }
            @for curve in legend {
                span class={ "key " (class(curve)) } { (curve.name) " " (units::bytes(curve.latest as f64)) }
            }
        }
        svg viewBox=(format!("0 0 {WIDTH} {}", y(0) + 22.0)) role="img" aria-label={ (title) " memory over time" } {
            @for bytes in (0..=steps).map(|number| number * step) {
                path.grid d=(format!("M{LEFT} {:.1}H{WIDTH}", y(bytes))) {}
                text x=(LEFT - 8.0) y=(format!("{:.1}", y(bytes) + 4.0)) text-anchor="end" {
                    (units::bytes(bytes as f64))
                }
            }
            @for curve in curves {
                @if let Some(outline) = outline(curve) {
                    path class={ (if curve.is_filled { "area " } else { "line " }) (class(curve)) } d=(outline) {}
                }
            }
            @if let Some((time, bytes)) = peak {
                @let is_late = time > (start + end) / 2.0;
                circle.peak cx=(format!("{:.1}", x(time))) cy=(format!("{:.1}", y(bytes))) r="4" {}
                text x=(format!("{:.1}", x(time) + if is_late { -8.0 } else { 8.0 })) y=(format!("{:.1}", y(bytes) - 2.0)) text-anchor=(if is_late { "end" } else { "start" }) {
                    "peak " (units::bytes(bytes as f64))
                }
            }
            @for (time, anchor, label) in times {
                text x=(format!("{:.1}", x(time))) y=(y(0) + 17.0) text-anchor=(anchor) { (label) }
            }
        }
    }
}
