use super::growers::Certainty;
use super::*;
use crate::observation::{
    ContainerId, Content, HeapScan, LengthWord, MIB, Measure, PathRow, Slot, WordKind,
};
use crate::report::Payload;

const ADDRESS: u64 = 0x10_0000;
const SLOT: u64 = 0x20_0000;

/// One object in a variable, which alone keeps this many MiB.
fn object(path: &str, content: Content, mib: u64) -> PathRow {
    let mut row = PathRow {
        path: path.into(),
        objects: 1,
        is_users: true,
        ..PathRow::default()
    };
    row.largest.address = ADDRESS;
    row.slot = Some(Slot {
        word: SLOT,
        owner: None,
    });
    row.reached.bytes[content as usize] = mib * MIB;
    row.reached.buffers = 1;
    row.retained_bytes = mib * MIB;
    row
}

/// Each item has one MiB.
fn list(path: &str, items: u64) -> PathRow {
    let largest = ContainerId {
        address: ADDRESS,
        type_address: 8,
        length_word: LengthWord::Count(ADDRESS + 16),
    };
    PathRow {
        containers: u64::from(items > 0),
        items,
        largest,
        ..object(path, Content::Tensors, items)
    }
}

fn within(parent: u32, row: PathRow) -> PathRow {
    PathRow {
        parent: Some(parent),
        ..row
    }
}

fn scan(ledger: &mut HolderLedger, time: f64, rows: Vec<PathRow>) {
    let rows = rows
        .into_iter()
        .map(|row| PathRow {
            read_at: time,
            ..row
        })
        .collect();
    ledger.note_scan(HeapScan {
        started: time,
        rows,
        ..HeapScan::default()
    });
}

/// One scan a second.
fn scanned(values: &[u64], rows: impl Fn(u64) -> Vec<PathRow>) -> HolderLedger {
    let mut ledger = HolderLedger::default();
    for (second, value) in (0..).zip(values) {
        scan(&mut ledger, f64::from(second), rows(*value));
    }
    ledger
}

fn holders(ledger: &HolderLedger, mib_per_second: f64) -> Vec<Holder> {
    let growers = ledger
        .growers()
        .into_iter()
        .map(|grower| (1, grower))
        .collect();
    ranking::rank(growers, mib_per_second * MIB as f64, &[])
        .iter()
        .map(holder)
        .collect()
}

fn paths(ledger: &HolderLedger, mib_per_second: f64) -> Vec<String> {
    holders(ledger, mib_per_second)
        .into_iter()
        .map(|holder| holder.path)
        .collect()
}

fn words(ledger: &HolderLedger) -> Vec<(u64, WordKind)> {
    ledger
        .watch_targets()
        .iter()
        .map(|target| (target.word, target.kind))
        .collect()
}

fn steady_rates(ledger: &HolderLedger) -> Vec<f64> {
    let steady = ledger
        .growers()
        .into_iter()
        .filter(|grower| grower.certainty == Certainty::Steady);
    steady.map(|grower| grower.items_per_second()).collect()
}

/// A scan before and after, and a reading of the length each second between them.
fn probed(lengths: [u64; 5]) -> HolderLedger {
    let mut ledger = scanned(&lengths[..1], |items| vec![list("kept", items)]);
    for (second, length) in (0..).zip(lengths) {
        ledger.note_lengths(
            &vec![Some(length); ledger.probed().len()],
            f64::from(second),
        );
    }
    scan(&mut ledger, 4.0, vec![list("kept", lengths[4])]);
    ledger
}

#[test]
fn a_length_probe_tells_growth_from_a_refill_and_from_one_step() {
    assert_eq!(steady_rates(&probed([100, 110, 120, 130, 140])), [10.0]);
    assert!(probed([100, 150, 200, 20, 140]).growers().is_empty());
    assert!(steady_rates(&probed([100, 100, 140, 140, 140])).is_empty());
}

#[test]
fn a_container_freed_at_shutdown_still_counts() {
    let mut ledger = probed([100, 110, 120, 130, 140]);
    ledger.note_lengths(&[None], 5.0);
    assert!(steady_rates(&ledger).is_empty());
    ledger.rewind(4.5);
    assert_eq!(steady_rates(&ledger), [10.0]);
}

#[test]
fn without_a_probe_five_scans_must_rise_evenly() {
    let rates = |items: &[u64]| steady_rates(&scanned(items, |items| vec![list("kept", items)]));
    assert_eq!(rates(&[10, 20, 30, 40, 50]), [10.0]);
    assert!(rates(&[10, 20, 30, 40]).is_empty());
    assert!(rates(&[10, 12, 30, 33, 50]).is_empty());
}

#[test]
fn a_gain_goes_to_the_container_and_neither_to_its_owner_nor_to_its_items() {
    let ledger = scanned(&[1, 2, 3, 4, 5], |count| {
        let items = PathRow {
            objects: count,
            containers: count,
            items: 10 * count,
            ..list("model.kept[*]", count)
        };
        vec![
            object("model", Content::Tensors, count),
            within(0, list("model.kept", count)),
            within(1, items),
        ]
    });
    assert_eq!(paths(&ledger, 1.0), ["model.kept"]);
    assert_eq!(words(&ledger), [(ADDRESS + 16, WordKind::Length)]);
}

#[test]
fn a_scalar_that_drags_a_graph_is_watched_at_its_slot_and_its_grad_fn() {
    let total = |mib| {
        vec![PathRow {
            grad_fn_word: Some(0x30_0000),
            ..object("total", Content::Graph, mib)
        }]
    };
    // The third scan missed the graph.
    let ledger = scanned(&[2, 4, 0, 8, 10, 12], total);
    let [holder] = &holders(&ledger, 2.0)[..] else {
        panic!("not one holder")
    };
    assert_eq!(
        (holder.retained_bytes, holder.bytes_per_second),
        (Some(12 * MIB), Some(2 * MIB))
    );
    assert_eq!(holder.payload, Some(Payload::AutogradGraph));
    assert_eq!(
        words(&ledger),
        [(SLOT, WordKind::Pointer), (0x30_0000, WordKind::Pointer)]
    );
}

#[test]
fn two_scans_are_enough_for_a_variable_whose_probe_keeps_rising() {
    let named = |lengths: [Option<u64>; 5]| {
        let text = |mib| {
            let mut row = object("text", Content::Buffers, mib);
            row.largest.address += 64 * mib;
            row.largest.length_word = LengthWord::InVariable {
                slot: SLOT,
                measure: Measure::Length,
            };
            vec![row]
        };
        let mut ledger = scanned(&[1], text);
        for (second, length) in (0..).zip(lengths) {
            ledger.note_lengths(&vec![length; ledger.probed().len()], f64::from(second));
        }
        scan(&mut ledger, 4.0, text(5));
        paths(&ledger, 1.0)
    };
    assert_eq!(named([Some(1), Some(2), None, Some(4), Some(5)]), ["text"]);
    assert!(named([1, 4, 2, 3, 5].map(Some)).is_empty());
}

#[test]
fn a_variable_that_holds_temporaries_is_no_holder() {
    for mib in [
        &[0, 40][..],
        &[1, 1, 40],
        &[1, 1, 1, 1, 40],
        &[1, 40, 1, 1, 1],
        &[3, 40, 9, 30, 2, 35],
        &[0, 40, 40, 40],
    ] {
        assert_eq!(
            paths(
                &scanned(mib, |mib| vec![object("loss", Content::Graph, mib)]),
                10.0
            ),
            [""; 0],
            "{mib:?}"
        );
    }
    let on_stack = |mib| {
        vec![PathRow {
            is_temporary: true,
            ..object("step: <temporary>", Content::Graph, mib)
        }]
    };
    assert!(scanned(&[2, 4, 6, 8, 10], on_stack).growers().is_empty());
}

#[test]
fn a_steps_output_that_was_read_ever_later_in_the_step_is_no_holder() {
    let output = |mib| {
        let mut row = object("output", Content::Graph, mib);
        row.largest.address += 64 * mib;
        vec![row]
    };
    let rising = scanned(&[330, 410, 1200], output);
    assert_eq!(paths(&rising, 400.0), ["output"]);
    assert!(paths(&rising, 7.0).is_empty(), "the job gains far less");
    let fallen = scanned(&[330, 410, 1200, 1220, 16], output);
    assert!(paths(&fallen, 400.0).is_empty());
}

#[test]
fn a_buffer_that_fills_is_told_from_one_that_is_replaced() {
    let filling = scanned(&[2, 4, 6], |mib| {
        let mut row = object("replay.frames", Content::Arrays, mib);
        row.reached.untouched_bytes = (100 - mib) * MIB;
        vec![row]
    });
    assert_eq!(
        holders(&filling, 2.0)[0].payload,
        Some(Payload::FillingBuffer)
    );
    assert_eq!(words(&filling), []);
    let replaced = scanned(&[2, 4, 6], |mib| {
        let mut frame = object("frame", Content::Arrays, mib);
        frame.largest.address += 64 * mib;
        vec![
            frame,
            within(0, object("frame.values", Content::Arrays, mib)),
        ]
    });
    let [holder] = &holders(&replaced, 2.0)[..] else {
        panic!("not one holder")
    };
    assert_eq!(
        (&*holder.path, holder.payload),
        ("frame", Some(Payload::GrowingBuffer))
    );
    assert_eq!(words(&replaced), [(SLOT, WordKind::Pointer)]);
}

#[test]
fn a_list_that_grows_once_an_epoch_is_watched_after_one_rise_and_named_after_two() {
    let epochs = |count: u64| {
        let items: Vec<_> = (0..=count).flat_map(|epoch| [epoch; 10]).collect();
        scanned(&items, |items| vec![list("checkpoints", items)])
    };
    assert_eq!(words(&epochs(1)), [(ADDRESS + 16, WordKind::Length)]);
    assert!(paths(&epochs(1), 0.1).is_empty());
    assert_eq!(paths(&epochs(2), 0.1), ["checkpoints"]);
    assert!(paths(&epochs(2), 5.0).is_empty());
}

#[test]
fn new_references_to_old_objects_rank_below_what_is_retained() {
    let ledger = scanned(&[1, 2, 3, 4, 5], |count| {
        vec![
            list("kept", count),
            PathRow {
                retained_bytes: 0,
                ..list("index", 3 * count)
            },
        ]
    });
    assert_eq!(paths(&ledger, 1.0), ["kept"]);
    // When the job gains that much more, they are new objects that two variables share.
    assert_eq!(paths(&ledger, 4.0), ["index", "kept"]);
}

#[test]
fn a_scan_of_the_users_variables_alone_forgets_no_library() {
    let cache = |items| {
        vec![PathRow {
            is_users: false,
            ..list("library.cache", items)
        }]
    };
    let mut ledger = scanned(&[1, 2], cache);
    for _ in 0..5 {
        ledger.note_scan(HeapScan {
            is_users_only: true,
            ..HeapScan::default()
        });
    }
    scan(&mut ledger, 4.0, cache(5));
    assert_eq!(paths(&ledger, 1.0), ["library.cache"]);
}

#[test]
fn a_scan_of_the_users_variables_alone_borrows_the_names_that_it_lacks() {
    let row = |path, identity, items| PathRow {
        identity,
        read_at: items as f64,
        ..list(path, items)
    };
    let mut ledger = scanned(&[0], |_| vec![row("trainer.callbacks", 7, 0)]);
    for items in 1..=2 {
        let rows = vec![row("trainer.*", 8, items), row("trainer.*", 7, items)];
        ledger.note_scan(HeapScan {
            rows,
            is_users_only: true,
            ..HeapScan::default()
        });
    }
    assert_eq!(paths(&ledger, 1.0), ["trainer.callbacks"]);
}

#[test]
fn a_heap_is_slow_to_scan_by_its_whole_scans_alone() {
    let mut ledger = HolderLedger::default();
    let mut is_slow_after = |seconds, is_users_only| {
        ledger.note_scan(HeapScan {
            seconds,
            is_users_only,
            ..HeapScan::default()
        });
        ledger.is_slow_to_scan()
    };
    assert_eq!(
        [
            is_slow_after(0.2, false),
            is_slow_after(3.0, false),
            is_slow_after(0.1, true)
        ],
        [false, true, true]
    );
}

#[test]
fn a_row_holds_what_the_rows_within_it_hold() {
    let mut ledger = HolderLedger::default();
    for count in 1..=2 {
        let items = PathRow {
            objects: count,
            ..object("kept[*]", Content::Tensors, count)
        };
        let rows = [list("kept", count), within(0, items), list("other", 1)];
        let rows = rows
            .map(|row| PathRow {
                read_at: count as f64,
                ..row
            })
            .into();
        ledger.note_scan(HeapScan {
            rows,
            answers: vec![(0x5000, 1), (0x6000, 2)],
            ..HeapScan::default()
        });
    }
    let key = ledger.watch_targets()[0].key;
    assert_eq!(
        [0x5000, 0x6000, 0x7000].map(|address| ledger.holds(key, address)),
        [true, false, false]
    );
}
