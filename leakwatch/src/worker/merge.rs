//! Interleaves a thread's Python frames with its native ones.

use std::sync::Arc;

use crate::observation::Frame;

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

/// Both innermost first. Each native call of the evaluator is replaced by the Python frames that it
/// was running: those up to the first that native code called.
pub fn merge(
    native: impl Iterator<Item = Arc<Frame>>,
    python: Vec<(Arc<Frame>, bool)>,
    truncated: bool,
) -> Vec<Arc<Frame>> {
    let has_python = !python.is_empty();
    let mut runs = python
        .split_inclusive(|(_, called_from_native)| *called_from_native)
        .peekable();
    let mut merged = Vec::new();
    for frame in native {
        match runs.next_if(|_| frame.function.as_deref() == Some(EVALUATOR)) {
            Some(run) => merged.extend(run.iter().map(|(frame, _)| frame.clone())),
            None => merged.push(frame),
        }
        // What lies beyond a cut would seem to have called the last frame before it.
        if truncated && has_python && runs.peek().is_none() {
            break;
        }
    }
    // The copied native stack may end before Python's does.
    merged.extend(runs.flatten().map(|(frame, _)| frame.clone()));
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(name: &str) -> Arc<Frame> {
        Arc::new(Frame {
            function: Some(name.into()),
            ..Frame::default()
        })
    }

    #[test]
    fn python_frames_take_the_evaluators_place() {
        let native = ["malloc", EVALUATOR, "map_next", EVALUATOR].map(frame);
        let python = [
            ("inner", false),
            ("callback", true),
            ("caller", true),
            ("beyond_the_copy", true),
        ];
        let merged = merge(
            native.into_iter(),
            python.map(|(name, entry)| (frame(name), entry)).to_vec(),
            false,
        );
        let names: Vec<_> = merged
            .iter()
            .flat_map(|frame| frame.function.as_deref())
            .collect();
        assert_eq!(
            names,
            [
                "malloc",
                "inner",
                "callback",
                "map_next",
                "caller",
                "beyond_the_copy"
            ]
        );
    }
}
