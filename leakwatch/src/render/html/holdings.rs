//! What a job holds: a treemap, and a tree of owners that opens. Neither needs JavaScript.

use indexmap::IndexMap;
use maud::{Markup, html};
use streemap::Rect;

use super::page::{paragraphs, section};
use crate::render::holdings::{self as words, size};
use crate::render::printable;
use crate::report::{Holdings, Owner, Part, label};
use crate::units;

/// In the units that the layout keeps square.
const MAP_SIZE: (f64, f64) = (1000.0, 360.0);
/// Python's parts are shown by their owners.
const OWNED_PARTS: [Part; 5] = [
    Part::PythonObjects,
    Part::PythonGarbage,
    Part::Tensors,
    Part::Arrays,
    Part::SharedMemory,
];

struct Tile {
    name: String,
    bytes: u64,
    /// The index of its owner.
    owner: Option<usize>,
    place: Rect<f64>,
}

pub fn body(holdings: &Holdings) -> Markup {
    let blocks = words::malloc_blocks(holdings).map(|(bytes, blocks)| format!("{bytes}: {blocks}"));
    html! {
        (section("Parts", parts(holdings)))
        (section("Host memory by owner", treemap(host_tiles(holdings))))
        (section("GPU memory by owner", treemap(gpu_tiles(holdings))))
        (section("Owners", tree(holdings)))
        (section("malloc's blocks by size", paragraphs(blocks)))
    }
}

fn parts(holdings: &Holdings) -> Markup {
    html! {
        @for (part, bytes) in words::parts(holdings) {
            @let share = words::percent(bytes, holdings);
            div.part {
                span.share style={ "--share:" (share) "%" } { (share) "%" }
                span.rate { (size(bytes)) }
                span.title { (label(&part)) }
            }
            @if let Some(advice) = holdings.advice.get(&part) { p { b { "Fix:" } " " (printable(advice)) } }
        }
        (paragraphs(words::summaries(holdings)))
    }
}

fn tile(name: impl Into<String>, bytes: u64, owner: Option<usize>) -> Tile {
    Tile {
        name: name.into(),
        bytes,
        owner,
        place: Rect::from_size(0.0, 0.0),
    }
}

fn owner_tiles(holdings: &Holdings, bytes: fn(&Owner) -> u64) -> Vec<Tile> {
    holdings
        .owners
        .iter()
        .enumerate()
        .map(|(index, owner)| tile(&owner.path, bytes(owner), Some(index)))
        .collect()
}

fn host_tiles(holdings: &Holdings) -> Vec<Tile> {
    let mut tiles = owner_tiles(holdings, |owner| owner.retained_bytes);
    let others = words::parts(holdings)
        .into_iter()
        .filter(|(part, _)| !OWNED_PARTS.contains(part));
    tiles.extend(others.map(|(part, bytes)| tile(label(&part), bytes, None)));
    let rest = tiles.iter().fold(holdings.memory_bytes, |rest, tile| {
        rest.saturating_sub(tile.bytes)
    });
    tiles.push(tile("libraries and small owners", rest, None));
    tiles
}

fn gpu_tiles(holdings: &Holdings) -> Vec<Tile> {
    let mut tiles = owner_tiles(holdings, |owner| owner.gpu_bytes);
    tiles.extend(
        holdings
            .gpu
            .and_then(|gpu| Some(tile("cache and context", gpu.other_bytes?, None))),
    );
    tiles
}

fn treemap(mut tiles: Vec<Tile>) -> Markup {
    tiles.retain(|tile| tile.bytes > 0);
    if tiles.is_empty() {
        return Markup::default();
    }
    tiles.sort_by_key(|tile| std::cmp::Reverse(tile.bytes));
    let (width, height) = MAP_SIZE;
    streemap::squarify(
        Rect::from_size(width, height),
        &mut tiles,
        |tile| tile.bytes as f64,
        |tile, place| tile.place = place,
    );
    html! {
        div.treemap {
            @for Tile { name, bytes, owner, place } in tiles {
                @let [x, y, w, h] = [place.x / width, place.y / height, place.w / width, place.h / height].map(|share| 100.0 * share);
                a.tile.python[owner.is_some()].native[owner.is_none()]
                    href=[owner.map(|index| format!("#owner-{index}"))]
                    title={ (printable(&name)) ": " (size(bytes)) }
                    style=(format!("left:{x:.2}%;top:{y:.2}%;width:{w:.2}%;height:{h:.2}%")) {
                    b { (printable(&name)) } br; (size(bytes))
                }
            }
        }
    }
}

/// The owners under the frames and modules that their paths begin in.
fn tree(holdings: &Holdings) -> Markup {
    let mut roots: IndexMap<&str, Vec<(usize, &Owner)>> = IndexMap::new();
    for (index, owner) in holdings.owners.iter().enumerate() {
        let root = owner.path.split_once(": ").or(owner.path.split_once('.'));
        roots
            .entry(root.map_or(&owner.path, |(root, _)| root))
            .or_default()
            .push((index, owner));
    }
    html! {
        @for (root, owners) in roots {
            @let sum = |bytes: fn(&Owner) -> u64| owners.iter().map(|(_, owner)| bytes(owner)).fold(0, u64::saturating_add);
            details.finding open {
                summary {
                    span.rate { (words::weight(sum(|owner| owner.retained_bytes), sum(|owner| owner.gpu_bytes))) }
                    span.title { (printable(root)) }
                }
                @for (index, owner) in &owners { (branch(*index, owner, holdings)) }
            }
        }
    }
}

fn branch(index: usize, owner: &Owner, holdings: &Holdings) -> Markup {
    html! {
        details.finding.owner {
            summary {
                span.rate { (words::weight(owner.retained_bytes, owner.gpu_bytes)) }
                code.holder { (printable(&owner.path)) }
                span.dim { (printable(&words::about(owner, holdings))) }
            }
            // Within the element, so that a link to it opens it.
            div id={ "owner-" (index) } {
                (paragraphs(words::sharers(owner)))
                @if let Some(advice) = &owner.advice { p { b { "Fix:" } " " (printable(advice)) } }
                (paragraphs(owner.tensors.iter().map(words::tensors)))
                @for part in &owner.contents {
                    p.dim.stack {
                        (words::weight(part.bytes, part.gpu_bytes)) " in " (printable(&part.path))
                        @if let Some(kind) = &part.kind { ": " (units::grouped(part.objects)) " × " (printable(kind)) }
                    }
                }
            }
        }
    }
}
