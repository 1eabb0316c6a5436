//! What every page is made of.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::observation::Gap;
use crate::render::printable;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

pub fn page(title: &str, body: Markup, gaps: &[Gap], footer: &str) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content=(POLICY);
            meta name="viewport" content="width=device-width, initial-scale=1";
            link rel="icon" href="data:,";
            title { "leakwatch: " (printable(title)) }
            style { (PreEscaped(include_str!("report.css"))) }
            main {
                (body)
                (section("Not seen", paragraphs(gaps.iter().map(|gap| &gap.message))))
                footer.dim { (footer) " leakwatch " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string() + "\n"
}

pub fn paragraphs(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Markup {
    html! { @for line in lines { p { (printable(line.as_ref())) } } }
}

/// Nothing if `body` is empty.
pub fn section(title: &str, body: Markup) -> Markup {
    html! { @if !body.0.is_empty() { section { h2 { (title) } (body) } } }
}
