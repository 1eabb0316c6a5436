use super::*;
use crate::observation::MIB;
use crate::report::Reason;

fn note_totals(ledger: &mut DeviceLedger, time: Seconds, totals: Vec<(u32, u64, u64)>) {
    let reading = GpuProbeReading {
        pid: 1,
        time,
        totals,
        ..GpuProbeReading::default()
    };
    ledger.note_reading(&reading, 0.0);
}

/// In MiB a second. Each step of 0.1 s makes 50 blocks of 8 MiB and frees all but `kept`. The
/// last step stalls in the middle until the period ends at `end`.
fn rate(kept: u64, end: Seconds) -> f64 {
    let mut ledger = DeviceLedger::default();
    for step in 0..=20 {
        let (addresses, began) = (
            step * 50..step * 50 + if step < 20 { 50 } else { 25 },
            step as f64 / 10.0,
        );
        for address in addresses.clone() {
            let block = DeviceActivity::Allocate {
                space: Space::Tensor,
                address,
                size: 8 * MIB,
                weight: 8 * MIB,
            };
            ledger.observe(1, block, None, began + (address % 50 + 1) as f64 / 1000.0);
        }
        for address in addresses.skip(kept as usize).filter(|_| step < 20) {
            ledger.observe(
                1,
                DeviceActivity::Free {
                    space: Space::Tensor,
                    address,
                },
                None,
                began + 0.07,
            );
        }
    }
    ledger.note_reading(
        &GpuProbeReading {
            pid: 1,
            session: 1,
            time: end,
            ..GpuProbeReading::default()
        },
        0.0,
    );
    ledger.net_rate(1, &ledger.all().collect::<Vec<_>>(), 0.0) / MIB as f64
}

#[test]
fn totals_that_are_seen_in_two_stretches_tell_a_leak_from_a_step() {
    let reason = |mib: fn(Seconds) -> f64| {
        let mut ledger = DeviceLedger::default();
        for time in (0..=12).chain(80..=88).map(|tick| f64::from(tick) / 8.0) {
            let totals = vec![(0, mib(time) as u64 * MIB, mib(time) as u64 * MIB)];
            note_totals(&mut ledger, time, totals);
        }
        ledger.series().trend(8 * MIB).unwrap().reason
    };
    assert_eq!(reason(|time| 100.0 + 20.0 * time), Reason::Rising);
    assert_eq!(
        reason(|time| if time < 5.0 { 100.0 } else { 300.0 }),
        Reason::RecentStep
    );
}

#[test]
fn tensors_that_are_freed_at_exit_still_grew() {
    let mut ledger = DeviceLedger::default();
    for tick in 0..=84 {
        let reserved = (100 + 5 * tick.min(80)) * MIB;
        let totals = vec![(0, if tick > 80 { 0 } else { reserved }, reserved)];
        let time = tick as f64 / 8.0;
        note_totals(&mut ledger, time, totals);
    }
    ledger.rewind(10.5);
    let series = ledger.series();
    assert_eq!(series.allocated.last().unwrap().1, (500 * MIB) as f64);
    assert_eq!(
        series.allocated, series.reserved,
        "the cache gained nothing more"
    );
}

#[test]
fn a_handle_of_host_memory_is_pinned_until_it_is_both_released_and_unmapped() {
    let mut ledger = DeviceLedger::default();
    for activity in [
        DeviceActivity::Allocate {
            space: Space::HostHandle,
            address: 7,
            size: MIB,
            weight: MIB,
        },
        DeviceActivity::Map {
            address: 1 << 40,
            handle: 7,
        },
        DeviceActivity::Free {
            space: Space::Handle,
            address: 7,
        },
    ] {
        ledger.observe(1, activity, None, 0.5);
    }
    ledger.observe(
        1,
        DeviceActivity::Unmap {
            range: 1 << 40..(1 << 40) + MIB,
        },
        None,
        1.5,
    );
    ledger.note_reading(
        &GpuProbeReading {
            pid: 1,
            session: 1,
            time: 2.0,
            ..GpuProbeReading::default()
        },
        0.0,
    );
    let level = ledger.pinned_level();
    assert_eq!([level[MOMENTS / 2].1, level[MOMENTS].1], [MIB as f64, 0.0]);
    assert!(
        ledger.series().driver.is_empty(),
        "none of it lies on the GPU"
    );
}

#[test]
fn a_period_that_ends_in_a_stalled_step_does_not_blame_its_temporaries() {
    for end in [2.03, 2.3, 4.0] {
        assert_eq!(rate(0, end), 0.0, "{end}");
        assert!(
            (rate(1, end) / 80.0 - 1.0).abs() < 0.15,
            "{end}: {}",
            rate(1, end)
        );
    }
}
