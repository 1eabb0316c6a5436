//! The report of an investigation.

use super::gaps;
use super::state::Investigation;
use crate::analysis::blame::conclusion::{self, Circumstances};
use crate::analysis::blame::{answer, holders, start_up};
use crate::analysis::blame::{death, peak};
use crate::analysis::evidence::accounting::TEARDOWN;
use crate::analysis::policy::patience;
use crate::analysis::trend::Trend;
use crate::observation::{Fact, Gap, GapCode, MIB, Record, Seconds};
use crate::report::{Kind, Reason, Report, Verdict};
use crate::units;

impl Investigation {
    /// `None` if no start-up was seen.
    fn start_up_ended(&self, until: Seconds) -> Option<Seconds> {
        let imported = self
            .imports
            .ended()
            .into_iter()
            .chain(self.warm_up_ends)
            .reduce(f64::max);
        if self.setup.age.is_some() {
            return imported;
        }
        let mut points = self
            .usage
            .accounting
            .series
            .project(|reading| reading.bytes.held() as f64);
        points.retain(|(time, _)| {
            *time <= until && imported.is_none_or(|imported| *time >= imported)
        });
        start_up::end_of_loading(&points).or(imported)
    }

    pub fn apply(&mut self, record: Record) {
        if matches!(record.fact, Fact::Shown) {
            self.answered = Some(self.current())
                .filter(patience::has_answer)
                .or(self.answered.take());
        }
        self.file(record);
    }

    /// A last report that shows no growth has what was found while there was some.
    pub fn report(&self) -> Report {
        let mut report = self.current();
        if let Some(earlier) = self
            .answered
            .as_ref()
            .filter(|_| self.has_stopped && !report.is_growing())
        {
            report.take_findings_from(earlier);
            report.overhead = Some(self.governor.overhead());
            let seconds = units::duration(earlier.observed_seconds);
            let message = format!(
                "The growth has stopped. The findings are from the first {seconds}, when it grew."
            );
            report
                .gaps
                .push(Gap::new(GapCode::EarlierFindings, message));
        }
        report
    }

    /// A job that saves its work and shuts down has not stopped leaking: this is when such a last pause began.
    fn last_pause(&self) -> Option<Seconds> {
        let points = self.usage.accounting.series.points();
        let ((start, _), (end, last)) = (
            points.first().filter(|_| self.usage.ending.is_some())?,
            points.last()?,
        );
        let below = points
            .iter()
            .rposition(|(_, reading)| reading.bytes.held() + MIB / 2 < last.bytes.held())?;
        Some(points[below + 1].0).filter(|began| end - began <= TEARDOWN.min((end - start) / 3.0))
    }

    /// The time between the start-up, whose end comes with it, and `until`.
    fn working_time(&self, until: Seconds) -> (Circumstances<'_>, Option<Seconds>) {
        let (all, start_up_ended) = (
            self.usage.accounting.series.points(),
            self.start_up_ended(until),
        );
        let all = &all[..all.partition_point(|(time, _)| *time <= until)];
        let readings = &all
            [all.partition_point(|(time, _)| start_up_ended.is_some_and(|ended| *time < ended))..];
        (
            Circumstances {
                usage: &self.usage,
                readings,
                min_growth: self.setup.min_growth,
                unix_offset: self.setup.unix_offset,
            },
            start_up_ended,
        )
    }

    fn current(&self) -> Report {
        let (usage, ledgers, names) = (&self.usage, &self.ledgers, &self.names.stacks);
        let is = |time: &Circumstances, reasons: &[Reason]| {
            time.trend()
                .is_some_and(|trend| reasons.contains(&trend.reason))
        };
        let whole = self.working_time(Seconds::INFINITY);
        let unpaused = self
            .last_pause()
            .filter(|_| is(&whole.0, &[Reason::LevelledOff, Reason::Slowing]))
            .map(|began| self.working_time(began));
        let unpaused = unpaused.filter(|(time, _)| is(time, &[Reason::Rising]));
        let (all, has_paused) = (usage.accounting.series.points(), unpaused.is_some());
        let (circumstances, start_up_ended) = unpaused.unwrap_or(whole);
        let since = start_up_ended.unwrap_or(Seconds::NEG_INFINITY);
        let trend = circumstances.trend();
        let mut report = circumstances.report(trend.as_ref());
        if let Some((first, last)) = all
            .first()
            .zip(all.last())
            .filter(|_| start_up_ended.is_some() || has_paused)
        {
            report.timeline = conclusion::timeline(all, self.setup.unix_offset);
            report.observed_seconds = ((last.0 - first.0) * 10.0).round() / 10.0;
            let seconds = units::duration(since.clamp(first.0, last.0) - first.0);
            let message = format!(
                "The first {seconds} were the job's start-up, and count as neither growth nor findings."
            );
            report.gaps.extend(
                (since - first.0 >= 1.0).then(|| Gap::new(GapCode::StartUpLeftOut, message)),
            );
        }
        let mut on_gpu = ledgers.devices.series();
        for points in [
            &mut on_gpu.allocated,
            &mut on_gpu.reserved,
            &mut on_gpu.driver,
        ] {
            points.retain(|(time, _)| *time >= since);
        }
        let gpu_trend = circumstances.add_gpu(&mut report, &mut on_gpu);
        report.overhead = Some(self.governor.overhead());

        let may_grow =
            |trend: &Trend| trend.reason.verdict() != Verdict::Steady && trend.rate > 0.0;
        let (trend, gpu_trend) = (trend.filter(may_grow), gpu_trend.filter(may_grow));
        if let Some(trend) = &trend {
            conclusion::add_findings(&mut report, trend, &usage.accounting, ledgers, names, since);
        }
        if let Some(((gpu, trend), end)) = report
            .gpu
            .as_mut()
            .zip(gpu_trend.as_ref())
            .zip(ledgers.pages.checks.last())
        {
            conclusion::add_gpu_findings(gpu, trend, &on_gpu, ledgers, names, *end);
        }
        if trend.is_some() || gpu_trend.is_some() {
            let after_start_up = self
                .holders
                .iter()
                .map(|(pid, ledger)| (*pid, ledger.since(since)))
                .collect();
            let keys = holders::add_holders(&mut report, &after_start_up);
            answer::Evidence {
                names: &self.names,
                stores: &ledgers.stores,
                held: &self.held,
            }
            .add_to(&mut report, &keys);
        }
        if let Some(trend) = trend.filter(|_| !ledgers.blocks.windows.is_empty()) {
            report
                .gaps
                .extend(conclusion::keeper_not_seen(&report.findings, trend.rate));
        }
        if report
            .findings
            .iter()
            .all(|finding| finding.kind != Kind::Pinned)
        {
            report.gaps.extend(conclusion::uncounted_pinned_memory(
                ledgers,
                self.setup.min_growth,
            ));
        }
        peak::adopt(
            &mut report,
            &peak::named(usage, &self.names, self.setup.unix_offset),
        );
        if let Some(gpu) = &mut report.gpu {
            gpu.peak = peak::on_gpu(&ledgers.devices, &self.names, self.setup.unix_offset)
                .or(gpu.peak.take());
        }
        report.death = death::of(&report, usage, None);
        peak::mark(&mut report, usage);
        let gaps = gaps::all(self, &report);
        report.gaps.extend(gaps);
        if report
            .gaps
            .iter()
            .any(|gap| gap.code == GapCode::OtherUsers)
        {
            // They were listed with root's rights, and may be the other user's.
            for shared in report
                .findings
                .iter_mut()
                .filter_map(|finding| finding.shared.as_mut())
            {
                shared.orphaned_paths.clear();
            }
        }
        report
    }
}
