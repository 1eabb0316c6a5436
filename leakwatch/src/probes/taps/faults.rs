//! Samples a thread's page faults, as often as its share of the budget allows.

use std::io;
use std::sync::Arc;

use perf_event::Builder;
use perf_event::events::Software;

use super::reader::{Hit, Listener, Reader};
use super::{Tap, Tapped};
use crate::clock;
use crate::observation::{Activity, MIB, PAGE_SIZE, Pid, Seconds};

/// From linux/perf_event.h.
const IOC_PERIOD: libc::Ioctl = 0x4008_2404;
/// The stall that can be saved up, so that a burst of faults has enough samples.
const MAX_CREDIT: Seconds = 0.005;
/// The bounds of how many faults one sample stands for. Huge pages are so few that each may be sampled.
const SPACING: (f64, f64) = (8.0, 65_536.0);
/// Where samples this far apart still have no frames, fewer would have none either.
const PATIENT_SPACING: f64 = 256.0;

struct Faults {
    share: f64,
    credit: Seconds,
    tended: Seconds,
    hit_at: Seconds,
    /// The mean of the period.
    spacing: f64,
    least_spacing: f64,
    /// About how much has been touched since the process's counters were last read.
    unread_bytes: f64,
    /// 0 until the event is on.
    period: u64,
}

impl Tap {
    /// The thread is held up for `share` of its time.
    pub fn on_faults(tapped: &Arc<Tapped>, thread: Pid, share: f64) -> io::Result<Self> {
        let faults = Faults {
            share,
            credit: MAX_CREDIT,
            tended: clock::now(),
            hit_at: 0.0,
            spacing: SPACING.0,
            least_spacing: SPACING.0,
            unread_bytes: 0.0,
            period: 0,
        };
        let mut event = Builder::new(Software::PAGE_FAULTS_MIN);
        event.mmap_data(true).mmap2(true);
        Self::open(event, tapped, thread, faults)
    }
}

impl Faults {
    fn adapted_spacing(&mut self, hits: usize, was_late: bool, stall: Option<Seconds>) -> f64 {
        let now = clock::now();
        let earned = (now - std::mem::replace(&mut self.tended, now)) * self.share;
        self.credit = (self.credit + earned - stall.unwrap_or(0.0)).min(MAX_CREDIT);
        let is_hasty = stall.is_some_and(|stall| {
            (now - std::mem::replace(&mut self.hit_at, now)) * self.share < stall
        });
        let factor = match self.credit / MAX_CREDIT {
            // The scheduler lets a reader go first only so often.
            _ if hits > 1 => 2.0,
            ..0.0 if is_hasty => 2.0,
            _ if was_late && self.spacing < PATIENT_SPACING => 1.5,
            ..0.5 if is_hasty => 1.15,

            0.5.. if !is_hasty => 0.9,
            _ => 1.0,
        };
        (self.spacing * factor).clamp(self.least_spacing, SPACING.1)
    }
}

impl Listener for Faults {
    fn listen(&mut self, reader: &mut Reader, hits: Vec<Hit>) -> io::Result<()> {
        let (count, has_python) = (hits.len(), reader.tapped.python().thread_list != 0);
        let mut was_late = false;
        for (index, mut hit) in hits.into_iter().enumerate() {
            let is_last = index + 1 == count;
            // Hits that came before we could draw again had the same period.
            let faults = if index == 0 {
                self.spacing
            } else {
                self.period as f64
            };
            self.unread_bytes += faults * hit.page_bytes as f64;
            // The counters tell how high this fault stood only if no others have followed.
            let counters = (is_last && self.unread_bytes >= MIB as f64)
                .then(|| reader.tapped.process.counters().ok())
                .flatten();
            let stood_still = is_last && reader.complete(&mut hit);
            let counters = counters
                .filter(|_| stood_still || !has_python)
                .inspect(|_| self.unread_bytes = 0.0);
            let start = hit.address - hit.address % hit.page_bytes;
            let what = Activity::Fault {
                range: start..start + hit.page_bytes,
                faults,
            };
            was_late |= has_python && !stood_still;
            self.least_spacing = if hit.page_bytes > PAGE_SIZE {
                1.0
            } else {
                SPACING.0
            };

            reader.send(
                hit.time,
                what,
                (stood_still || !has_python).then_some(hit.stack),
                counters,
            );
        }
        let spacing = self.adapted_spacing(count, was_late, (count > 0).then_some(reader.stall));
        if count == 0 && spacing == self.spacing && self.period != 0 {
            return Ok(());
        }
        // A geometric period gives each fault the same chance, whenever it is drawn anew and whatever the job's rhythm.
        self.spacing = spacing;
        self.period = 1 + ((1.0 - fastrand::f64()).ln() / (1.0 - 1.0 / spacing).ln()) as u64;
        // The kernel begins a period only as it switches the event on.
        reader.sampler.disable()?;
        // SAFETY: the request takes the address of a period.
        unsafe {
            crate::probes::perf::control(
                &reader.sampler,
                IOC_PERIOD,
                &raw const self.period as usize,
            )
        }?;
        reader.sampler.enable()
    }
}
