"""Writes the layouts of PyTorch's C++ objects as Rust, by compiling a probe against each release's headers."""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

OUTPUT = Path(__file__).parent.parent / "leakwatch/src/python/heap/torch/layouts.rs"
RELEASES = [f"2.{minor}" for minor in range(1, 17)]
# PyPI's Linux wheels used libstdc++'s old strings until this release. Other builds had the new ones.
LAST_WITH_OLD_STRINGS = 6
HEADER = """\
//! Generated from PyTorch's headers by `cargo xtask torch-layouts`. Do not edit.

use super::layout::Layout;

pub const LAYOUTS: &[Layout] = &[
"""
INCLUDES = """\
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
using namespace c10;
using namespace torch::autograd;
"""
SIZES = "offsetof(TensorImpl, sizes_and_strides_) + offsetof(c10::impl::SizesAndStrides, {})"
DATA = "offsetof(StorageImpl, data_ptr_) + offsetof(DataPtr, {})"
FIELDS = {
    "storage": "offsetof(TensorImpl, storage_)",
    "autograd": "offsetof(TensorImpl, autograd_meta_)",
    "dimensions": SIZES.format("size_"),
    "sizes": SIZES.format("inlineStorage_"),
    "elements": "offsetof(TensorImpl, numel_)",
    "dtype": "offsetof(TensorImpl, data_type_)",
    "storage_data": DATA.format("ptr_"),
    "storage_device": DATA.format("device_"),
    "storage_bytes": "offsetof(StorageImpl, size_bytes_)",
    "name": "offsetof(AutogradMeta, name_)",
    "grad": "offsetof(AutogradMeta, grad_)",
    "grad_fn": "offsetof(AutogradMeta, grad_fn_)",
    "node_depth": "offsetof(Node, topological_nr_)",
    "node_edges": "offsetof(Node, next_edges_)",
    "edge_bytes": "sizeof(Edge)",
}


def fetch_headers(release: str, folder: Path) -> Path:
    """From the macOS wheel, which has the same headers as Linux's at a tenth of the size."""
    wanted = ["--no-deps", "--only-binary=:all:", "--platform=macosx_15_0_arm64", "--python-version=3.11"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    subprocess.run([*pip, *wanted, f"torch=={release}.*"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith("torch/include/")])
    return folder / "torch/include"


def measure(headers: Path, has_new_strings: bool) -> tuple[int, ...]:
    source = INCLUDES + f'extern "C" {{ long layout[] = {{ {", ".join(FIELDS.values())} }}; }}\n'
    flags = ["-std=c++20", "-w", "-fno-access-control", f"-D_GLIBCXX_USE_CXX11_ABI={has_new_strings:d}"]
    command = ["g++", *flags, f"-I{headers}", "-xc++", "-S", "-o-", "-"]
    assembly = subprocess.check_output(command, input=source, text=True)
    return tuple(map(int, re.findall(r"\.quad\s+(\d+)", assembly.split("\nlayout:")[1])[: len(FIELDS)]))


def main() -> None:
    users: dict[tuple[int, ...], list[str]] = {}
    for release in reversed(RELEASES):
        with tempfile.TemporaryDirectory() as folder:
            headers = fetch_headers(release, Path(folder))
            users.setdefault(measure(headers, True), []).insert(0, release)
            if int(release.split(".")[1]) <= LAST_WITH_OLD_STRINGS:
                users.setdefault(measure(headers, False), []).insert(0, f"{release} (old ABI)")
    text = HEADER
    for offsets, releases in users.items():
        fields = "".join(f"        {name}: {offset},\n" for name, offset in zip(FIELDS, offsets, strict=True))
        text += f"    // {', '.join(releases)}\n    Layout {{\n{fields}    }},\n"
    OUTPUT.write_text(text + "];\n")


if __name__ == "__main__":
    main()
