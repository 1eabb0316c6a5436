//! The one way into an investigation: what is recorded is exactly what is analysed.

use std::fs::File;
use std::os::fd::AsFd;

use crate::analysis::investigation::Investigation;
use crate::clock;
use crate::observation::{Fact, Gap, GapCode, Record, Seconds, Setup};
use crate::recording::Recorder;

/// For stress tests, which want as many windows as can be had.
const WINDOW_SCALE_VARIABLE: &str = "LEAKWATCH_WINDOW_SCALE";

pub struct Journal {
    investigation: Investigation,
    recorder: Option<Recorder<File>>,
}

impl Journal {
    pub fn begin(setup: Setup, is_recorded: bool) -> std::io::Result<Self> {
        let record = || {
            Recorder::begin(
                File::from(std::io::stdout().as_fd().try_clone_to_owned()?),
                &setup,
            )
        };
        let recorder = is_recorded.then(record);
        let mut journal = Self {
            investigation: Investigation::new(setup),
            recorder: None,
        };
        match recorder.transpose() {
            Ok(recorder) => journal.recorder = recorder,
            Err(error) => journal.give_up_recording(&error),
        }
        if let Some(scale) = std::env::var(WINDOW_SCALE_VARIABLE)
            .ok()
            .and_then(|text| text.parse().ok())
        {
            journal.investigation.governor.window_scale = scale;
        }
        Ok(journal)
    }

    pub fn state(&self) -> &Investigation {
        &self.investigation
    }

    pub fn take_forgotten(&mut self) -> Vec<crate::analysis::investigation::Forgotten> {
        std::mem::take(&mut self.investigation.forgotten)
    }

    pub fn is_recorded(&self) -> bool {
        self.recorder.is_some()
    }

    pub fn note(&mut self, fact: Fact) {
        self.note_at(clock::now(), fact);
    }

    pub fn note_gap(&mut self, code: GapCode, message: impl Into<String>) {
        let gap = Gap::new(code, message);
        if self.investigation.would_take(&gap) {
            self.note(Fact::Gap(gap));
        }
    }

    pub fn note_at(&mut self, time: Seconds, fact: Fact) {
        let record = Record { time, fact };
        if let Some(Err(error)) = self
            .recorder
            .as_mut()
            .map(|recorder| recorder.write(&record))
        {
            self.give_up_recording(&error);
        }
        self.investigation.apply(record);
        // Recorded as a fact, so that samples keep their weights under another release's governor.
        let threshold = self.investigation.governor.page_threshold;
        if threshold < self.investigation.ledgers.pages.threshold() {
            self.note_at(time, Fact::PageThreshold(threshold));
        }
    }

    pub fn flush(&mut self) {
        if let Some(Err(error)) = self.recorder.as_mut().map(Recorder::flush) {
            self.give_up_recording(&error);
        }
    }

    pub fn end(&mut self) {
        self.note(Fact::End);
        if let Some(Err(error)) = self.recorder.take().map(Recorder::finish) {
            self.give_up_recording(&error);
        }
    }

    /// A full disk costs the rest of the recording, and not the report.
    fn give_up_recording(&mut self, error: &std::io::Error) {
        self.recorder = None;
        let message = format!(
            "The recording could not be written to its end ({error}): choose another --record."
        );
        self.note_gap(GapCode::RecordingCutOff, message);
    }
}
