//! Scans a real interpreter through a reader that alters words which a scan reads.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::analysis::holdings;
use crate::observation::{HeapScan, Look, NativeUse, ProcessLook};
use crate::python::heap::{Freshness, Heap, Objects, Specimen};
use crate::target::{CachedMemory, CountedPages, Memory, Readable};

const PROGRAM: &str = "
import _collections
class Slotted: __slots__ = ('member',)
class Plain: pass
def generate(local): yield local
def main():
    slotted, plain, generator = Slotted(), Plain(), generate([1.5])
    slotted.member, plain.table, plain.queue = {1, 2}, {'a': [b'x']}, _collections.deque(range(300))
    closure, plain.buffer = lambda: plain, bytearray(5000)
    try: raise ValueError(plain)
    except ValueError as error: plain.error = error
    garbage = [{'key': b'x' * 2**21}]
    garbage.append(garbage)
    del garbage
    wait()
main()
";

struct Altered {
    memory: CachedMemory<'static>,
    words: FxHashMap<u64, u64>,
    /// Filled during the first scan, which alters nothing.
    read: BTreeSet<u64>,
    stretches: Option<Vec<u64>>,
}

impl Readable for Altered {
    fn read_into(&mut self, address: u64, buffer: &mut [u8]) -> Option<()> {
        self.memory.read_into(address, buffer)?;
        for (word, bytes) in (address..).step_by(8).zip(buffer.chunks_mut(8)) {
            self.read.extend(self.stretches.is_none().then_some(word));
            if let Some(value) = self.words.get(&word) {
                bytes.copy_from_slice(&value.to_ne_bytes()[..bytes.len()]);
            }
        }
        Some(())
    }
}

impl Objects for Altered {
    fn text(&mut self, address: u64) -> Option<[u8; 64]> {
        self.memory.text(address)
    }

    fn stretches(
        &mut self,
        bytes: u64,
        must_stop: &dyn Fn() -> bool,
        is_wanted: &dyn Fn(&Memory, u64) -> bool,
    ) -> Vec<u64> {
        self.stretches
            .get_or_insert_with(|| self.memory.stretches(bytes, must_stop, is_wanted))
            .clone()
    }

    fn is_allocatable(&self, address: u64) -> bool {
        self.memory.is_allocatable(address)
    }

    fn resident_bytes(&mut self, buffer: Range<u64>) -> Option<u64> {
        self.memory.resident_bytes(buffer)
    }

    /// The interpreter is idle, so no copy gets old.
    fn require(&mut self, _: Freshness) {}

    fn is_counted(&mut self, address: u64) -> bool {
        self.memory.is_counted(address)
    }

    fn is_shared(&self, address: u64) -> bool {
        self.memory.is_shared(address)
    }
}

fn scan(heap: &Heap, memory: &mut Altered, asked: &[u64]) -> HeapScan {
    heap.scan_memory(memory, &Specimen::request(asked), &|| false)
}

struct Interpreter {
    heap: Heap,
    memory: Altered,
    addresses: Vec<u64>,
}

impl Interpreter {
    fn start() -> Self {
        let python: &Specimen = Box::leak(Box::new(Specimen::start(PROGRAM)));
        let mut memory = Altered {
            memory: CachedMemory::open(&python.process).unwrap(),
            words: FxHashMap::default(),
            read: BTreeSet::new(),
            stretches: None,
        };
        memory.memory.counted = Some(CountedPages::default());
        let rows = scan(&python.heap, &mut memory, &[]).rows;
        assert!(
            rows.iter()
                .any(|row| row.path.ends_with("plain.queue") && row.items == 300)
        );
        Self {
            heap: python.heap,
            addresses: memory.read.iter().copied().collect(),
            memory,
        }
    }
}

/// Each nine bytes choose a word, and what it becomes.
pub fn object_graph(bytes: &[u8]) {
    thread_local! {
        static INTERPRETER: RefCell<Interpreter> = RefCell::new(Interpreter::start());
    }
    INTERPRETER.with_borrow_mut(
        |Interpreter {
             heap,
             memory,
             addresses,
             ..
         }| {
            memory.words.clear();
            for &[a, b, c, d, e, f, g, h, how] in bytes.as_chunks().0 {
                let (place, number) = (
                    u32::from_ne_bytes([a, b, c, d]),
                    u32::from_ne_bytes([e, f, g, h]),
                );
                let address = |index: u32| addresses[index as usize % addresses.len()];
                let value = match how % 6 {
                    0 => address(number),
                    1 | 2 => memory.memory.word(address(number), 0).unwrap_or(0),
                    3 => u64::from(number) << (how / 6),
                    4 => u64::MAX - u64::from(number % 64),
                    _ => u64::from(number % 300),
                };
                memory.words.insert(address(place), value);
            }
            let python = Some(heap.inventory(memory, Specimen::request(&[]).is_users, &|| false));
            let (bytes, native) = (8 << 20, Some(NativeUse::default()));
            let process = ProcessLook {
                bytes,
                proportional_bytes: bytes,
                python,
                native,
                ..ProcessLook::default()
            };
            let held = holdings::of(Look {
                processes: vec![process],
                ..Look::default()
            });
            assert_eq!(held.parts.values().sum::<u64>(), bytes);
            let scan = scan(heap, memory, &addresses[..addresses.len().min(64)]);
            for (index, row) in (0..).zip(&scan.rows) {
                assert!(
                    row.retained_bytes <= row.reached.total_bytes() && row.parent < Some(index)
                );
            }
            assert!(
                scan.answers
                    .iter()
                    .all(|(_, row)| (*row as usize) < scan.rows.len())
            );
        },
    );
}
