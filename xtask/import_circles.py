"""Fails if modules of one folder of leakwatch/src import each other in a circle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "leakwatch/src"
Module = tuple[str, ...]


def module_of(file: Path) -> Module:
    return tuple(part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod")


def imports(file: Path) -> Iterator[Module]:
    code = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod \w+ \{", file.read_text())[0])
    for start, path, group in re.findall(r"\b(crate::|(?:super::)+)((?:\w+::)*)(\w+|\{[^}]*)", code):
        base = () if start == "crate::" else module_of(file)[: -start.count("super")]
        for name in re.findall(r"\w+", group):
            yield (*base, *path.split("::")[:-1], name)


def main() -> None:
    files = [file for file in SOURCE.rglob("*.rs") if not {"tests", "simulation"} & set(module_of(file))]
    modules = set(map(module_of, files))
    graph: dict[Module, set[Module]] = {}
    for file in files:
        for imported in imports(file):
            own = module_of(file)
            depth = next((at + 1 for at, pair in enumerate(zip(own, imported, strict=False)) if len(set(pair)) > 1), 0)
            if depth and imported[:depth] in modules:
                graph.setdefault(own[:depth], set()).add(imported[:depth])
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        sys.exit("these import each other in a circle: " + " <- ".join("::".join(module) for module in error.args[1]))


if __name__ == "__main__":
    main()
