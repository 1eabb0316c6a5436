//! The flame graph: its tree as JSON, and the script that draws it.

use maud::{Markup, PreEscaped, html};
use serde::Serialize;

use crate::analysis::site::is_interpreter;
use crate::render::profile::{frame_name, samples};
use crate::report::{Language, Report};

#[derive(Default, Serialize)]
struct Node {
    name: String,
    /// Its CSS class.
    style: &'static str,
    bytes: u64,
    children: Vec<Node>,
}

impl Node {
    fn child(&mut self, name: String, style: &'static str) -> &mut Self {
        let index = self
            .children
            .iter()
            .position(|child| child.name == name)
            .unwrap_or_else(|| {
                self.children.push(Self {
                    name,
                    style,
                    ..Self::default()
                });
                self.children.len() - 1
            });
        &mut self.children[index]
    }
}

pub fn graph(report: &Report) -> serde_json::Result<Markup> {
    let mut root = Node {
        name: "all growth".into(),
        style: "root",
        ..Node::default()
    };
    for sample in samples(report) {
        root.bytes += sample.bytes;
        let memory = report.gpu.as_ref().map(|_| {
            (
                if sample.is_gpu { "GPU" } else { "host" }.to_owned(),
                "root",
            )
        });
        let frames = sample.frames.iter().rev().map(|frame| {
            let style = match (frame.language, frame.user_code) {
                (Language::Python, true) => "python own",
                (Language::Python, false) => "python",
                (Language::Native, true) => "native own",
                (Language::Native, false) if is_interpreter(frame) => "native interpreter",
                (Language::Native, false) => "native",
            };
            (frame_name(frame), style)
        });
        memory
            .into_iter()
            .chain(frames)
            .fold(&mut root, |parent, (name, style)| {
                let node = parent.child(name, style);
                node.bytes += sample.bytes;
                node
            });
    }
    if root.bytes == 0 {
        return Ok(Markup::default());
    }
    // Without `<`, no name can end the script element.
    let tree = serde_json::to_string(&root)?.replace('<', "\\u003c");
    Ok(html! {
        p.controls {
            input #search type="search" placeholder="Search frames" aria-label="Search frames";
            label { input #libraries type="checkbox"; " every frame" }
            span.key.python.own { "your Python" }
            span.key.python { "library Python" }
            span.key.native { "native" }
            span #matched .dim {}
        }
        div #flame {}
        p #detail .dim { "Click a frame to zoom in, and one above it to zoom out." }
        script #tree type="application/json" { (PreEscaped(tree)) }
        script { (PreEscaped(include_str!("flame.js"))) }
    })
}
