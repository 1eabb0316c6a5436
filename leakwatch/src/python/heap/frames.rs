//! What functions, generators, tracebacks and frames refer to.

use leakwatch_common::ABSENT;

use super::graph::Origin;
use super::paths::{NOTHING, Step};
use super::source::Objects;
use super::types::{FIRST_FIELD, LENGTH, SECOND_FIELD};
use super::walk::Walk;
use crate::observation::Content;

impl<M: Objects> Walk<'_, M> {
    fn inside(&mut self, object: Origin, label: &str) -> Origin {
        let step = self.paths.text(label);
        Origin {
            path: self.paths.child(object.path, step),
            ..object
        }
    }

    /// Its globals are not followed: they are a root of their own.
    pub fn add_function(&mut self, function: Origin, address: u64) -> Option<()> {
        let offsets = self.heap.offsets;
        let code = self.memory.word(address, offsets.function_code)?;
        self.add(function, NOTHING, code);
        for (offset, name) in [
            (offsets.function_defaults, ".__defaults__"),
            (offsets.function_keyword_defaults, ".__kwdefaults__"),
        ] {
            if let Some(defaults) = self
                .memory
                .word(address, offset)
                .filter(|defaults| *defaults != 0)
            {
                let step = self.paths.text(name);
                self.add(function, step, defaults);
            }
        }
        let closure = self
            .memory
            .word(address, offsets.function_closure)
            .filter(|closure| *closure != 0)?;
        // In garbage the tuple may have been come upon first, and would then seem to be held from outside.
        self.exclude(function.node, closure);
        let (names, count) = (self.variables(code), self.memory.word(closure, LENGTH)?);
        let inside = self.inside(function, ".<closure>.");
        for (slot, name) in (0..).zip(names.get(names.len().checked_sub(count as usize)?..)?) {
            let cell = self.memory.word(closure, offsets.tuple_items + 8 * slot)?;
            let step = self.paths.step(Step::Variable(*name));
            self.add(inside, step, cell);
        }
        Some(())
    }

    pub fn add_generator(&mut self, generator: Origin, address: u64) -> Option<()> {
        let offsets = self.heap.offsets;
        let frame = match offsets.generator_state {
            ABSENT => self.memory.word(address, offsets.generator_frame)?,
            // Once it has finished, its slots are stale.
            state
                if self.memory.field::<i8>(address, state)? <= offsets.generator_running as i8 =>
            {
                address + u64::from(offsets.generator_frame)
            }
            _ => return None,
        };
        let inside = self.inside(generator, ".<locals>.");
        self.add_locals(inside, frame, address)
    }

    /// A whole chain of tracebacks and their frames share one path.
    pub fn add_traceback(&mut self, traceback: Origin, address: u64) -> Option<()> {
        self.paths.tally(traceback.path).content = Some(Content::Traceback);
        for next_or_frame in self.memory.field::<[u64; 2]>(address, FIRST_FIELD)? {
            self.add(traceback, NOTHING, next_or_frame);
        }
        Some(())
    }

    pub fn add_frame_object(&mut self, object: Origin, address: u64) -> Option<()> {
        // Since 3.11 the object points to its caller's, and then to the frame proper.
        let (caller, frame) = match self.heap.offsets.minor {
            ..=10 => (self.heap.offsets.frame_previous, address),
            _ => (FIRST_FIELD, self.memory.word(address, SECOND_FIELD)?),
        };
        // A running frame is a root, and its variables go by its function's name.
        if self.running_frames.contains(&frame) {
            return None;
        }
        let caller = self.memory.word(address, caller)?;
        self.add(object, NOTHING, caller);
        let inside = self.inside(object, ".<locals>.");
        self.add_locals(inside, frame, address)
    }
}
