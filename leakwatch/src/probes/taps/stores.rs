//! A hardware watchpoint in one thread, whose hits count only where the thread stood still at the store.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use perf_event::Builder;
use perf_event::events::Breakpoint;

use super::reader::{Hit, Listener, Reader};
use super::{Tap, Tapped};
use crate::observation::{Activity, Pid, WATCHPOINT_HITS};
use crate::probes::perf::{self, IOC_REFRESH};

/// The kernel switches the event off for good after this many hits that its reader has not seen.
const UNSEEN_HITS: u64 = 32;

/// A watched word, as the taps of all threads know it.
#[derive(Clone)]
pub struct Length(Arc<Mutex<Values>>);

struct Values {
    read: u64,
    /// Only the changes of the hits that were passed on are added up here.
    told: u64,
}

impl Length {
    pub fn new(value: u64) -> Self {
        Self(Arc::new(Mutex::new(Values {
            read: value,
            told: value,
        })))
    }
}

struct Stores {
    word: u64,
    length: Length,
    /// The count at which the kernel switches the event off. 0 until it is on.
    limit: u64,
    sent: u32,
}

impl Tap {
    pub fn on_stores(
        tapped: &Arc<Tapped>,
        thread: Pid,
        word: u64,
        length: Length,
    ) -> io::Result<Self> {
        // Its reader could not tell whether the word's value is from before the store or after.
        if crate::arch::WATCHPOINT_PRECEDES_STORE {
            return Err(io::Error::other("on arm64 they need root"));
        }
        Self::open(
            Builder::new(Breakpoint::write(word, 8)),
            tapped,
            thread,
            Stores {
                word,
                length,
                limit: 0,
                sent: 0,
            },
        )
    }
}

impl Listener for Stores {
    fn listen(&mut self, reader: &mut Reader, mut hits: Vec<Hit>) -> io::Result<()> {
        if hits.is_empty() && self.limit != 0 {
            return Ok(());
        }
        if let [_] = hits[..]
            && let Some(mut hit) = hits.pop()
            && let Some(change) = self.change(reader)
            && reader.complete(&mut hit)
        {
            let mut values = self.length.0.lock().unwrap_or_else(PoisonError::into_inner);
            values.told = values.told.wrapping_add(change);
            self.sent += 1;
            reader.send(
                hit.time,
                Activity::Store {
                    word: self.word,
                    length: values.told,
                },
                Some(hit.stack),
                None,
            );
        } else if self.limit != 0 {
            // The first store after a pause is the one that a reader is most likely to be in time for.
            reader.sampler.disable()?;
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..30)));
            reader.discard();
        }
        let count = reader.sampler.read()?;
        if (self.limit != 0 && count >= self.limit) || self.sent >= WATCHPOINT_HITS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let more = count + UNSEEN_HITS - std::mem::replace(&mut self.limit, count + UNSEEN_HITS);
        // SAFETY: the request takes a number of hits.
        unsafe { perf::control(&reader.sampler, IOC_REFRESH, more as usize) }?;
        self.change(reader);
        Ok(())
    }
}

impl Stores {
    /// Since any thread's tap last read the word.
    fn change(&self, reader: &Reader) -> Option<u64> {
        let mut values = self.length.0.lock().unwrap_or_else(PoisonError::into_inner);
        let value = reader.tapped.memory.resident_value::<u64>(self.word)?;
        Some(value.wrapping_sub(std::mem::replace(&mut values.read, value)))
    }
}
