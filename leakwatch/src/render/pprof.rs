//! A gzipped pprof profile. Each stack ends at its site, so that `pprof -top` ranks the lines to
//! fix and not malloc; what the site called is in the label `via`.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;

use super::finding::function;
use super::{printable, profile, sentences};
use crate::analysis::site::is_plumbing;
use crate::report::{Report, label};

/// The parts of pprof's `profile.proto` that are used. Strings are indices into `string_table`.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
}

/// A `ValueType` (type, unit), a `Label` (key, text) or a `Line` (function, line).
#[derive(Message)]
struct Pair {
    #[prost(uint64, tag = "1")]
    first: u64,
    #[prost(uint64, tag = "2")]
    second: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    label: Vec<Pair>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

struct Strings(IndexSet<String>);

impl Strings {
    fn id(&mut self, text: &str) -> u64 {
        self.0.insert_full(printable(text)).0 as u64
    }

    fn pair(&mut self, first: &str, second: &str) -> Pair {
        Pair {
            first: self.id(first),
            second: self.id(second),
        }
    }
}

pub fn pprof(report: &Report) -> std::io::Result<Vec<u8>> {
    let (mut strings, mut functions, mut locations) = (
        Strings(IndexSet::from([String::new()])),
        IndexSet::new(),
        IndexSet::new(),
    );
    let mut samples = Vec::new();
    for sample in profile::samples(report) {
        let (inner, outer) = sample.frames.split_at(sample.inner_frames());
        let mut location_id = Vec::new();
        for frame in outer {
            let file = frame
                .file
                .as_ref()
                .or(frame.module.as_ref())
                .map_or("", String::as_str);
            let (function, _) =
                functions.insert_full((strings.id(&function(frame)), strings.id(file)));
            location_id.push(
                locations
                    .insert_full((function as u64 + 1, frame.line.unwrap_or(0)))
                    .0 as u64
                    + 1,
            );
        }
        let mut labels = vec![
            strings.pair("kind", &label(&sample.finding.kind)),
            strings.pair("memory", if sample.is_gpu { "gpu" } else { "host" }),
        ];
        labels.extend(
            inner
                .iter()
                .find(|frame| !is_plumbing(frame))
                .map(|frame| strings.pair("via", &function(frame))),
        );
        samples.push(Sample {
            location_id,
            value: vec![sample.blocks, sample.bytes],
            label: labels,
        });
    }
    let headline = format!(
        "{}: {}",
        sentences::verdict(report).1,
        sentences::subject(report)
    );
    let answer = sentences::known_so_far(report);
    let notes = [&headline, &answer]
        .into_iter()
        .chain(report.gaps.iter().map(|gap| &gap.message));
    let profile = Profile {
        sample_type: vec![
            strings.pair("inuse_objects", "count"),
            strings.pair("inuse_space", "bytes"),
        ],
        sample: samples,
        location: (1..)
            .zip(locations)
            .map(|(id, (first, line))| Location {
                id,
                line: vec![Pair {
                    first,
                    second: line.into(),
                }],
            })
            .collect(),
        function: (1..)
            .zip(functions)
            .map(|(id, (name, filename))| Function { id, name, filename })
            .collect(),
        time_nanos: report
            .timeline
            .last()
            .map_or(0.0, |point| point.unix_seconds * 1e9) as u64,
        duration_nanos: (report.observed_seconds * 1e9) as u64,
        comment: notes.map(|note| strings.id(note)).collect(),
        string_table: strings.0.into_iter().collect(),
    };
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&profile.encode_to_vec())?;
    encoder.finish()
}
