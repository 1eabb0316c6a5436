//! Blame, judged on the recordings of real runs in `tests/recordings`, whole and with evidence withheld.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::*;
use crate::observation::{Activity, MIB};
use crate::report::{Kind, Site, Verdict, label};

#[derive(Deserialize)]
struct Case {
    file: PathBuf,
    /// Empty for a healthy program.
    #[serde(default)]
    kinds: Vec<String>,
    holder: Option<String>,
}

fn tests() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests")
}

fn recorded(name: &str) -> Vec<u8> {
    fs::read(tests().join("recordings").join(name).with_extension("rec")).unwrap()
}

fn cases() -> impl Iterator<Item = (String, Case)> {
    let cases: Vec<Case> =
        serde_json::from_slice(&fs::read(tests().join("cases/cases.json")).unwrap()).unwrap();
    cases.into_iter().map(|case| {
        (
            case.file
                .file_stem()
                .unwrap()
                .to_string_lossy()
                .into_owned(),
            case,
        )
    })
}

/// Whether the site's line in `tests/cases` has the mark.
fn is_marked(site: &Site, mark: &str) -> bool {
    let (Some(file), Some(line)) = (&site.file, site.line) else {
        return false;
    };
    let source = fs::read_to_string(
        tests()
            .join("cases")
            .join(Path::new(file).file_name().unwrap()),
    );
    source.is_ok_and(|source| {
        source
            .lines()
            .nth(line as usize - 1)
            .is_some_and(|text| text.contains(mark))
    })
}

fn replay_without(name: &str, is_withheld: impl Fn(&Fact) -> bool) -> Report {
    let file = recorded(name);
    let (setup, mut stream) = open(file.as_slice()).unwrap();
    let mut investigation = Investigation::new(setup);
    while let Some(record) = next::<Record>(&mut stream) {
        if !is_withheld(&record.fact) {
            investigation.apply(record);
        }
    }
    investigation.report()
}

fn is_of_a_window(fact: &Fact) -> bool {
    matches!(
        fact,
        Fact::Window(_)
            | Fact::Activity {
                what: Activity::Allocate { .. } | Activity::Free { .. },
                ..
            }
    )
}

#[test]
fn every_case_gets_its_verdict_kind_line_holder_and_keeping_line() {
    for (name, case) in cases() {
        let report = replay(recorded(&name).as_slice()).unwrap();
        if case.kinds.is_empty() {
            assert!(
                report.verdict == Verdict::Steady && report.answer.is_none(),
                "{name}"
            );
            continue;
        }
        let (first, answer) = (&report.findings[0], report.answer.as_ref().expect(&name));
        assert!(
            case.kinds.contains(&label(&first.kind)),
            "{name}: {:?}",
            first.kind
        );
        assert!(
            is_marked(first.site.as_ref().unwrap(), "# site"),
            "{name}: {:?}",
            first.site
        );
        assert!(
            answer
                .allocated_at
                .iter()
                .all(|line| is_marked(&line.site, "# site")),
            "{name}: {answer:?}"
        );
        if let Some(holder) = case.holder {
            assert!(
                answer
                    .holder
                    .as_ref()
                    .is_some_and(|path| path.contains(&holder)),
                "{name}: {answer:?}"
            );
        }
        if fs::read_to_string(tests().join("cases").join(case.file))
            .unwrap()
            .contains("# keeps")
        {
            assert!(
                answer
                    .kept_at
                    .as_ref()
                    .is_some_and(|line| is_marked(&line.site, "# keeps")),
                "{name}: {answer:?}"
            );
        }
    }
}

#[test]
fn first_touch_alone_confirms_no_line_in_a_heap() {
    let report = replay_without("weight_snapshots", |fact| {
        is_of_a_window(fact) || matches!(fact, Fact::Scan { .. })
    });
    assert_eq!(report.findings[0].confirmed, Some(false));
    assert!(
        report.top_site().is_none()
            && report
                .answer
                .is_none_or(|answer| answer.allocated_at.is_none())
    );
}

#[test]
fn a_holders_payloads_confirm_the_line_that_no_window_saw() {
    let answer = replay_without("growing_concat", is_of_a_window)
        .answer
        .unwrap();
    assert!(is_marked(&answer.allocated_at.unwrap().site, "# site"));
}

#[test]
fn no_keeping_line_is_guessed_where_no_store_was_seen() {
    let is_store = |fact: &Fact| {
        matches!(
            fact,
            Fact::Activity {
                what: Activity::Store { .. },
                ..
            }
        )
    };
    let answer = replay_without("tree_hidden_list", is_store).answer.unwrap();
    assert!(answer.holder.is_some() && answer.kept_at.is_none());
}

/// The holder, and the source of the lines that store and allocate.
fn answered(report: &Report) -> [Option<&str>; 3] {
    let answer = report.answer.as_ref().unwrap();
    let [kept, allocated] =
        [&answer.kept_at, &answer.allocated_at].map(|line| line.as_ref()?.source.as_deref());
    [answer.holder.as_deref(), kept, allocated]
}

#[test]
fn a_holder_on_the_gpu_gets_no_line_of_the_hosts_growth() {
    let report = replay(recorded("gpu_and_pinned").as_slice()).unwrap();
    let line = "outputs.append(activations.detach().clone())  # @kept";
    assert_eq!(
        answered(&report),
        ["__main__.outputs", line, line].map(Some)
    );
    assert_eq!(report.findings[0].kind, Kind::Pinned);
}

#[test]
fn the_output_of_a_transformers_step_is_no_holder() {
    let report = replay(recorded("gpu_transformer").as_slice()).unwrap();
    let [holder, kept, allocated] = answered(&report);
    assert_eq!((holder, report.holders.len()), (Some("__main__.kept"), 1));
    assert!(kept.unwrap().contains("kept.append") && allocated == kept);
}

#[test]
fn a_job_that_filled_its_gpu_and_exited_has_no_fragmented_cache() {
    let report = replay(recorded("gpu_out_of_memory").as_slice()).unwrap();
    let gpu = report.gpu.unwrap();
    let kinds: Vec<_> = gpu.findings.iter().map(|finding| finding.kind).collect();
    assert_eq!(kinds, [Kind::Tensors]);
    assert!(gpu.bytes.allocated > Some(1200 * MIB));
}

#[test]
fn a_file_that_is_cut_off_anywhere_says_so() {
    let whole = recorded("raw_mmap_deferred");
    for length in (30..whole.len())
        .step_by(whole.len() / 20)
        .chain([whole.len() - 1])
    {
        match replay(&whole[..length]) {
            Ok(report) => assert!(
                report
                    .gaps
                    .iter()
                    .any(|gap| gap.code == GapCode::RecordingCutOff),
                "{length}"
            ),
            Err(error) => assert!(matches!(error, RecordingError::Empty), "{length}: {error}"),
        }
    }
}

#[test]
fn a_foreign_file_and_a_later_version_are_refused() {
    assert!(matches!(
        replay(&b"{\"schema_version\": 1}\n"[..]),
        Err(RecordingError::Foreign)
    ));
    assert!(matches!(replay(&b""[..]), Err(RecordingError::Foreign)));
    assert!(matches!(
        replay(&b"leakwatch recording 99\n"[..]),
        Err(RecordingError::Version(99))
    ));
}
