//! A real interpreter to scan in tests. It is our own child, so reading it needs no privilege.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::AtomicBool;

use super::layout::Heap;
use super::request::ScanRequest;
use crate::python::{Interpreter, Runtime};
use crate::stacks::AddressSpace;
use crate::target::Process;

/// Finding `_PyRuntime` from outside takes root, so the child tells. `wait` prints a line and reads one.
const PRELUDE: &str = "
import sys, _ctypes
def wait(*numbers): print(*numbers, flush=True), sys.stdin.readline() or sys.exit()
print(sys.version_info[1], _ctypes.dlsym(_ctypes.dlopen(None), '_PyRuntime'), flush=True)
";

static NEVER: AtomicBool = AtomicBool::new(false);

/// It ends when it is dropped, since its input closes.
pub struct Specimen {
    child: Child,
    output: BufReader<ChildStdout>,
    pub process: Process,
    pub heap: Heap,
    /// What the program gave to its latest `wait`.
    pub numbers: Vec<u64>,
}

fn read_numbers(output: &mut impl BufRead) -> Vec<u64> {
    let mut line = String::new();
    assert!(
        output.read_line(&mut line).unwrap() > 0,
        "the program ended"
    );
    line.split_whitespace()
        .map(|number| number.parse().unwrap())
        .collect()
}

impl Specimen {
    /// Runs the program up to its first `wait`.
    pub fn start(program: &str) -> Self {
        let mut command = Command::new("/usr/bin/python3");
        command
            .args(["-ISc", &format!("{PRELUDE}{program}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().expect("this needs /usr/bin/python3");
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let told = read_numbers(&mut output);
        let numbers = read_numbers(&mut output);
        let (process, _) = Process::open(child.id()).unwrap();
        let runtime =
            Runtime::at(told[0] as u32, told[1]).expect("this Python's version is not supported");
        let interpreter = Interpreter::attach(&runtime, &process.memory().unwrap(), None).unwrap();
        Self {
            child,
            output,
            heap: interpreter.heap(&AddressSpace::default()),
            process,
            numbers,
        }
    }

    /// Runs the program up to its next `wait`.
    #[cfg_attr(fuzzing, allow(dead_code))]
    pub fn resume(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        self.numbers = read_numbers(&mut self.output);
    }

    pub fn request(asked: &[u64]) -> ScanRequest<'_> {
        ScanRequest {
            is_users: &|file| file == "<string>",
            asked,
            cancelled: &NEVER,
        }
    }
}

impl Drop for Specimen {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
