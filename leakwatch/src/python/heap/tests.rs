use super::specimen::Specimen;
use crate::observation::{Content, HeapScan, MIB, PAGE_SIZE, PathRow};

fn scan(python: &Specimen, asked: &[u64]) -> HeapScan {
    python
        .heap
        .scan(&python.process, &Specimen::request(asked))
        .unwrap()
}

fn row<'a>(scan: &'a HeapScan, path: &str) -> &'a PathRow {
    let paths = || scan.rows.iter().map(|row| &row.path).collect::<Vec<_>>();
    scan.rows
        .iter()
        .find(|row| row.path == path)
        .unwrap_or_else(|| panic!("no {path} in {:?}", paths()))
}

/// Rounded, since objects have headers.
fn mib(bytes: u64) -> u64 {
    (bytes + MIB / 2) / MIB
}

#[test]
fn a_variable_retains_what_nothing_else_leads_to() {
    let python = Specimen::start(
        "
def main():
    first = [b'a' * 3 * 2**20, b'b' * 5 * 2**20]
    second = [[first[1]]]
    wait(id(first[0]) + 100, id(second))
main()",
    );
    let inside = python.numbers[0];
    let page = (inside + 2 * PAGE_SIZE) / PAGE_SIZE * PAGE_SIZE;
    let scan = scan(&python, &[0x1_0008, inside, page]);
    let first = row(&scan, "main: first");
    assert_eq!(
        (
            first.items,
            mib(first.reached.total_bytes()),
            mib(first.retained_bytes)
        ),
        (2, 8, 3)
    );
    assert_eq!(mib(row(&scan, "main: second").reached.total_bytes()), 0);
    let answers: Vec<_> = scan
        .answers
        .iter()
        .map(|(address, row)| (*address, &*scan.rows[*row as usize].path))
        .collect();
    assert_eq!(
        answers,
        [(inside, "main: first[*]"), (page, "main: first[*]")]
    );
    let slot = row(&scan, "main: second").slot.unwrap();
    assert_eq!(
        python
            .process
            .memory()
            .unwrap()
            .value::<u64>(slot.word)
            .unwrap()
            & !7,
        python.numbers[1]
    );
    let quick = python
        .heap
        .users_only()
        .scan(&python.process, &Specimen::request(&[]))
        .unwrap();
    assert_eq!(row(&quick, "main: first").reached, first.reached);
    assert_eq!(row(&quick, "main: first").identity, first.identity);
    assert!(quick.objects < scan.objects);
}

#[test]
fn a_probe_follows_a_variable_that_is_rebound_and_a_container_written_in_c() {
    let mut python = Specimen::start(
        "
from _elementtree import Element, SubElement
def main():
    text, root = 'x' * 10_000, Element('root')
    for count in (300, 40):
        for _ in range(count): SubElement(root, 'item').append(Element('note'))
        text = text + 'y' * count + 'z'
        wait()
main()",
    );
    let (scan, memory) = (scan(&python, &[]), python.process.memory().unwrap());
    let (text, root) = (row(&scan, "main: text"), row(&scan, "main: root"));
    assert_eq!(
        (root.items, root.item_type.as_deref()),
        (300, Some("xml.etree.ElementTree.Element"))
    );
    assert!(root.retained_bytes > 600 * 64);
    python.resume();
    assert_eq!(
        (text.largest.length(&memory), root.largest.length(&memory)),
        (Some(10_342), Some(340))
    );
}

#[test]
fn tracebacks_chains_and_untouched_pages_are_told_apart() {
    let python = Specimen::start(
        "
import mmap
class Link:
    def __init__(self, rest): self.rest, self.data = rest, b'x' * 5000
def fail(error, size):
    batch = b'x' * size
    raise error
def main():
    error, head, lazy = ValueError(), None, mmap.mmap(-1, 64 * 2**20, mmap.MAP_PRIVATE)
    lazy.write(b'x' * 8 * 2**20)
    for _ in range(64):
        head = Link(head)
        try: fail(error, 2**15)
        except ValueError: pass
    wait()
main()",
    );
    let scan = scan(&python, &[]);
    assert_eq!(
        mib(row(&scan, "main: error").reached.bytes[Content::Traceback as usize]),
        2
    );
    assert_eq!(row(&scan, "main: head.rest").objects, 63);
    let lazy = row(&scan, "main: lazy").reached;
    // A huge page may be resident beyond the last byte written.
    assert!((8..=10).contains(&mib(lazy.total_bytes())));
    assert_eq!(mib(lazy.total_bytes() + lazy.untouched_bytes), 64);
}

#[test]
fn a_notebooks_results_are_under_out_and_its_cells_have_numbers() {
    const FILE: &str = "/tmp/ipykernel_1/42.py";
    let python = Specimen::start(&format!(
        "
import linecache
class Compiler: pass
class Shell:
    def get_ipython(self): pass
shell = Shell()
shell.compile = Compiler()
shell.compile._filename_map = {{'{FILE}': 7}}
linecache.cache['{FILE}'] = (9, None, ['x = 1\\n', 'x\\n'], '{FILE}')
get_ipython = shell.get_ipython
_oh = Out = {{}}
_ = _7 = Out[7] = b'x' * 2 * 2**20
wait()"
    ));
    assert_eq!(
        mib(row(&scan(&python, &[]), "__main__.Out").retained_bytes),
        2
    );
    let cell = |file| python.heap.cell_sources(&python.process, file);
    assert_eq!(
        cell(FILE),
        Some((Some(7), vec!["x = 1".into(), "x".into()]))
    );
    assert_eq!(
        (cell("/tmp/ipykernel_1/43.py"), cell("/srv/train.py")),
        (None, None)
    );
}
