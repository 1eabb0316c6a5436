"""Writes CPython's struct offsets as Rust, by compiling a probe against each interpreter's headers."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OUTPUT = Path(__file__).parent.parent / "leakwatch/src/python/offsets.rs"
HEADER = """\
//! Generated from CPython's headers by `cargo xtask python-offsets`. Do not edit.

use leakwatch_common::ABSENT;

use super::layout::Offsets;

pub const VERSIONS: &[Offsets] = &[
"""
INCLUDES = """\
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <internal/pycore_pystate.h>
#ifdef Py_GIL_DISABLED
#define FREE_THREADED 1
#else
#define FREE_THREADED 0
#endif
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
"""

# For each field: the C expression from a minor version on. Before the first, the field is absent.
# Numbers stand for a struct that older versions keep out of their headers.
FIELDS: dict[str, dict[int, str]] = {
    "minor": {8: "PY_MINOR_VERSION"},
    "free_threaded": {8: "FREE_THREADED"},
    "runtime_interpreter": {8: "offsetof(_PyRuntimeState, interpreters.main)", 13: ""},
    "interpreter_threads": {
        8: "offsetof(PyInterpreterState, tstate_head)",
        11: "offsetof(PyInterpreterState, threads.head)",
        13: "",
    },
    "published_interpreter": {13: "offsetof(_PyRuntimeState, debug_offsets.runtime_state.interpreters_head)"},
    "published_threads": {13: "offsetof(_PyRuntimeState, debug_offsets.interpreter_state.threads_head)"},
    "published_free_threaded": {13: "offsetof(_PyRuntimeState, debug_offsets.free_threaded)"},
    "state_next": {8: "offsetof(PyThreadState, next)"},
    "state_interpreter": {8: "offsetof(PyThreadState, interp)"},
    "state_thread_id": {8: "offsetof(PyThreadState, thread_id)"},
    "state_frame": {
        8: "offsetof(PyThreadState, frame)",
        11: "offsetof(PyThreadState, cframe)",
        13: "offsetof(PyThreadState, current_frame)",
    },
    "cframe_frame": {11: "offsetof(_PyCFrame, current_frame)", 13: ""},
    "frame_previous": {8: "offsetof(PyFrameObject, f_back)", 11: "offsetof(_PyInterpreterFrame, previous)"},
    "frame_code": {
        8: "offsetof(PyFrameObject, f_code)",
        11: "offsetof(_PyInterpreterFrame, f_code)",
        13: "offsetof(_PyInterpreterFrame, f_executable)",
    },
    "frame_instruction": {
        8: "offsetof(PyFrameObject, f_lasti)",
        11: "offsetof(_PyInterpreterFrame, prev_instr)",
        13: "offsetof(_PyInterpreterFrame, instr_ptr)",
    },
    "frame_marker": {11: "offsetof(_PyInterpreterFrame, is_entry)", 12: "offsetof(_PyInterpreterFrame, owner)"},
    "first_shim_owner": {12: "FRAME_OWNED_BY_CSTACK", 14: "FRAME_OWNED_BY_INTERPRETER"},
    "code_filename": {8: "offsetof(PyCodeObject, co_filename)"},
    "code_name": {8: "offsetof(PyCodeObject, co_name)", 11: "offsetof(PyCodeObject, co_qualname)"},
    "code_first_line": {8: "offsetof(PyCodeObject, co_firstlineno)"},
    "code_line_table": {8: "offsetof(PyCodeObject, co_lnotab)", 10: "offsetof(PyCodeObject, co_linetable)"},
    "code_instructions": {11: "offsetof(PyCodeObject, co_code_adaptive)"},
    "code_thread_copies": {14: "offsetof(PyCodeObject, co_tlbc)"},
    "bytes_length": {8: "offsetof(PyVarObject, ob_size)"},
    "bytes_data": {8: "offsetof(PyBytesObject, ob_sval)"},
    "string_length": {8: "offsetof(PyASCIIObject, length)"},
    "string_state": {8: "offsetof(PyASCIIObject, state)"},
    "string_kind_bit": {8: "({ PyASCIIObject text = {.state.kind = 1}; __builtin_ctz(*(short *)&text.state); })"},
    "string_ascii_data": {8: "sizeof(PyASCIIObject)"},
    "string_compact_data": {8: "sizeof(PyCompactUnicodeObject)"},
    "interpreter_modules": {
        8: "offsetof(PyInterpreterState, modules)",
        12: "offsetof(PyInterpreterState, imports.modules)",
        13: "",
    },
    "published_modules": {13: "offsetof(_PyRuntimeState, debug_offsets.interpreter_state.imports_modules)"},
    "collector": {8: "offsetof(_PyRuntimeState, gc)", 9: "offsetof(PyInterpreterState, gc)", 13: ""},
    "published_collector": {13: "offsetof(_PyRuntimeState, debug_offsets.interpreter_state.gc)"},
    "collector_enabled": {8: "offsetof(struct _gc_runtime_state, enabled)"},
    "frame_locals": {8: "offsetof(PyFrameObject, f_localsplus)", 11: "offsetof(_PyInterpreterFrame, localsplus)"},
    "code_names": {8: "offsetof(PyCodeObject, co_names)"},
    "code_variables": {8: "offsetof(PyCodeObject, co_varnames)", 11: "offsetof(PyCodeObject, co_localsplusnames)"},
    "code_cell_variables": {8: "offsetof(PyCodeObject, co_cellvars)", 11: ""},
    "code_free_variables": {8: "offsetof(PyCodeObject, co_freevars)", 11: ""},
    "code_stack_size": {8: "offsetof(PyCodeObject, co_stacksize)"},
    "function_code": {8: "offsetof(PyFunctionObject, func_code)"},
    "function_defaults": {8: "offsetof(PyFunctionObject, func_defaults)"},
    "function_keyword_defaults": {8: "offsetof(PyFunctionObject, func_kwdefaults)"},
    "function_closure": {8: "offsetof(PyFunctionObject, func_closure)"},
    "generator_frame": {8: "offsetof(PyGenObject, gi_frame)", 11: "offsetof(PyGenObject, gi_iframe)"},
    "generator_state": {11: "offsetof(PyGenObject, gi_frame_state)"},
    "generator_running": {11: "FRAME_EXECUTING"},
    "tuple_items": {8: "offsetof(PyTupleObject, ob_item)"},
    "keys_entry_count": {8: "32", 11: "offsetof(PyDictKeysObject, dk_nentries)"},
    "keys_indices": {8: "40", 11: "offsetof(PyDictKeysObject, dk_indices)"},
    "values_items": {8: "0", 11: "offsetof(PyDictValues, values)"},
    "type_name": {8: "offsetof(PyTypeObject, tp_name)"},
    "type_basic_size": {8: "offsetof(PyTypeObject, tp_basicsize)"},
    "type_item_size": {8: "offsetof(PyTypeObject, tp_itemsize)"},
    "type_flags": {8: "offsetof(PyTypeObject, tp_flags)"},
    "type_weak_list_offset": {8: "offsetof(PyTypeObject, tp_weaklistoffset)"},
    "type_members": {8: "offsetof(PyTypeObject, tp_members)"},
    "type_base": {8: "offsetof(PyTypeObject, tp_base)"},
    "type_dict": {8: "offsetof(PyTypeObject, tp_dict)"},
    "type_dict_offset": {8: "offsetof(PyTypeObject, tp_dictoffset)"},
    "type_cached_keys": {8: "offsetof(PyHeapTypeObject, ht_cached_keys)"},
}


def offsets_of(python: str, cross_compiler: str | None) -> str:
    query = "import sys, sysconfig; print(sys.version_info.minor, 't' in sys.abiflags, sysconfig.get_path('include'))"
    minor, free_threaded, include = subprocess.check_output([python, "-c", query], text=True).strip().split(" ", 2)
    statements, expressions = [], {}
    for name, history in FIELDS.items():
        expression = history.get(max((since for since in history if since <= int(minor)), default=0))
        if name == "code_thread_copies" and free_threaded == "False":
            expression = None
        value = f'%ld,\\n", (long)({expression})' if expression else 'ABSENT,\\n"'
        statements.append(f'printf("        {name}: {value});')
        expressions[name] = expression or ""
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(folder, "probe.c"), Path(folder, "probe")
        source.write_text(INCLUDES + "int main(void) {" + "\n".join(statements) + "}\n")
        flags = ["-w", f"-I{include}", f"-I{include}/internal"]
        subprocess.run(["cc", *flags, source, "-o", probe], check=True)
        fields = subprocess.check_output([probe], text=True)
        if cross_compiler:
            asserts = [
                f'_Static_assert({expressions[name]} == {number}, "{name}");\n'
                for name, number in re.findall(r"(\w+): (\d+)", fields)
                if expressions[name].startswith(("offsetof", "sizeof"))
            ]
            source.write_text(INCLUDES + "".join(asserts))
            subprocess.run([cross_compiler, *flags, "-fsyntax-only", source], check=True)
        return "    Offsets {\n" + fields + "    },\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the committed file differs")
    parser.add_argument("--cross-compiler", help="fail if an offset differs on this compiler's processor")
    parser.add_argument("interpreters", nargs="+")
    args = parser.parse_args()
    text = HEADER + "".join(offsets_of(python, args.cross_compiler) for python in args.interpreters) + "];\n"
    if not args.check:
        OUTPUT.write_text(text)
    elif OUTPUT.read_text() != text:
        print(f"{OUTPUT.name} is stale: run `cargo xtask python-offsets`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
