//! Recognises PyTorch's backward pass in stacks.

use std::borrow::Borrow;

use crate::report::{Frame, Language};

/// The Python functions that call into the engine, by the end of their file's path. Older versions lack the first.
const ENTRIES: [(&str, &str); 3] = [
    ("/torch/autograd/graph.py", "_engine_run_backward"),
    ("/torch/autograd/__init__.py", "backward"),
    ("/torch/autograd/__init__.py", "grad"),
];

/// Whether a thread whose innermost frame is `waiting` waits for the work of a thread with these native frames.
pub fn waits_for(waiting: &Frame, mut native: impl Iterator<Item = impl Borrow<Frame>>) -> bool {
    let is_entry = |(file, function): &(&str, &str)| {
        waiting
            .file
            .as_ref()
            .is_some_and(|path| path.ends_with(file))
            && waiting.function.as_deref() == Some(function)
    };
    // The copy of a deep stack may reach the node but not the engine.
    let is_engines =
        |name: &str| name.starts_with("torch::autograd::Engine::") || node_of(name).is_some();
    ENTRIES.iter().any(is_entry)
        && native.any(|frame| frame.borrow().function.as_deref().is_some_and(is_engines))
}

/// The node of the graph that a stack runs, such as `MulBackward0`. A node written in Python has frames that name it.
pub fn backward_node(frames: &[impl Borrow<Frame>]) -> Option<&str> {
    let native = frames
        .iter()
        .map(Borrow::borrow)
        .take_while(|frame| frame.language == Language::Native);
    native
        .filter_map(|frame| node_of(frame.function.as_deref()?))
        .next()
        .filter(|node| *node != "PyNode")
}

fn node_of(function: &str) -> Option<&str> {
    let class = function
        .strip_prefix("torch::autograd::")?
        .split('(')
        .next()?
        .strip_suffix("::apply")?;
    if let Some(custom) = class.strip_prefix("CppNode<") {
        return custom.strip_suffix('>');
    }
    // `Function<T>::apply` is a custom function's forward pass.
    Some(class.trim_start_matches("generated::")).filter(|node| !node.contains(['<', ':']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn native(names: &[&str]) -> Vec<Frame> {
        names
            .iter()
            .map(|name| Frame {
                function: Some((*name).into()),
                ..Frame::default()
            })
            .collect()
    }

    fn python(file: &str, function: &str) -> Frame {
        let (file, function) = (Some(file.into()), Some(function.into()));
        Frame {
            language: Language::Python,
            file,
            function,
            ..Frame::default()
        }
    }

    #[test]
    fn only_torchs_own_entry_waits_and_only_for_the_engine() {
        let engine = native(&["malloc", "torch::autograd::Engine::evaluate_function"]);
        let entry = python(
            "/site-packages/torch/autograd/graph.py",
            "_engine_run_backward",
        );
        assert!(waits_for(&entry, engine.iter()));
        assert!(waits_for(
            &python("/site-packages/torch/autograd/__init__.py", "grad"),
            engine.iter()
        ));
        assert!(waits_for(
            &entry,
            native(&["torch::autograd::generated::MmBackward0::apply"]).iter()
        ));
        assert!(!waits_for(
            &entry,
            native(&["malloc", "ncclProxyService"]).iter()
        ));
        assert!(!waits_for(
            &python("/home/ml/layers.py", "backward"),
            engine.iter()
        ));
    }

    #[test]
    fn the_innermost_node_is_named() {
        let outer = "torch::autograd::generated::MulBackward0::apply";
        for (inner, node) in [
            ("at::mul", Some("MulBackward0")),
            (
                "torch::autograd::AccumulateGrad::apply(std::vector<at::Tensor>&&)",
                Some("AccumulateGrad"),
            ),
            (
                "torch::autograd::CppNode<vision::RoiAlign>::apply",
                Some("vision::RoiAlign"),
            ),
            (
                "torch::autograd::Function<vision::RoiAlign>::apply",
                Some("MulBackward0"),
            ),
            ("torch::autograd::PyNode::apply", None),
        ] {
            assert_eq!(
                backward_node(&native(&["malloc", inner, outer])),
                node,
                "{inner}"
            );
        }
        assert_eq!(
            backward_node(&[vec![python("/home/ml/hooks.py", "log")], native(&[outer])].concat()),
            None
        );
    }
}
