//! A hardware watchpoint in one thread, whose hits count only where the thread stood still at the store.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use perf_event::Builder;
use perf_event::events::Breakpoint;

use super::reader::{Hit, Listener, Reader};
use super::{Tap, Tapped};
use crate::observation::{Activity, Pid, WATCHPOINT_HITS};
use crate::probes::perf::IOC_REFRESH;

/// The kernel switches the event off after this many unread hits. One would also lose the switch that follows it.
const UNREAD_HITS: usize = 2;
/// However few of them have had frames.
const MAX_HITS: usize = 20 * WATCHPOINT_HITS as usize;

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
    /// `None` until the event is on.
    hits: Option<usize>,
    sent: u32,
}

impl Tap {
    pub fn on_stores(
        tapped: &Arc<Tapped>,
        thread: Pid,
        word: u64,
        length: Length,
    ) -> io::Result<Self> {
        Self::open(
            Builder::new(Breakpoint::write(word, 8)),
            tapped,
            thread,
            Stores {
                word,
                length,
                hits: None,
                sent: 0,
            },
        )
    }
}

impl Listener for Stores {
    fn listen(&mut self, reader: &mut Reader, mut hits: Vec<Hit>) -> io::Result<()> {
        let (count, allowance) = (hits.len(), self.hits.map_or(UNREAD_HITS, |_| hits.len()));
        if allowance == 0 {
            return Ok(());
        }
        let seen = self.hits.get_or_insert(0);
        *seen += count;
        if *seen >= MAX_HITS || self.sent >= WATCHPOINT_HITS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        if count >= UNREAD_HITS {
            // The first store after a pause is the one that a reader is most likely to be in time for.
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..30)));
        }
        // SAFETY: the request takes a number of hits.
        unsafe { reader.control(IOC_REFRESH, allowance) }?;
        let Some(value) = reader.tapped.memory.resident_value::<u64>(self.word) else {
            return Ok(());
        };
        let mut values = self.length.0.lock().unwrap_or_else(PoisonError::into_inner);
        let change = value.wrapping_sub(std::mem::replace(&mut values.read, value));
        if let Some(mut hit) = hits.pop().filter(|_| count == 1)
            && reader.complete(&mut hit)
        {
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
        }
        Ok(())
    }
}
