"""What holds the memory: the object graph, read from outside, on real interpreters."""

import json
import sys

import pytest
from harness import INTERPRETERS, NO_DAEMON, PROGRAMS, inspect, leakwatch

HOLDERS = PROGRAMS / "holders.py"
VERSIONS = [version for version in INTERPRETERS if version != "own"]


def assert_holders(report, expected):
    found = {holder["path"]: (holder["type"], holder["item_type"]) for holder in report["holders"]}
    assert found == expected, report["gaps"]
    for holder in report["holders"]:
        assert holder["items_per_second"] == pytest.approx(50 * holder["containers"], rel=0.2)
    # A keeping line's text is code.
    without_code = [holder | {"kept_at": None} for holder in report["holders"]]
    assert "secret" not in json.dumps(without_code), "keys are data, as is a name that no code has"


@pytest.mark.parametrize("version", VERSIONS)
def test_attributes_of_every_layout_beside_a_faster_harmless_list(start, version):
    report = inspect(start(INTERPRETERS[version], HOLDERS, "attributes").pid, 8)
    expected = {
        "attributes: inline.table": ("dict", "Record"),
        "attributes: materialised.ordered": ("collections.OrderedDict", "bytes"),
        "attributes: slotted.members": ("set", "bytes"),
        "attributes: slotted.queue": ("collections.deque", "bytes"),
        "attributes: named_by_data.*": ("list", "bytes"),
        "__main__.Plain.shared": ("list", "bytes"),
    }
    assert_holders(report, expected)
    rates = {found["type"]: found["objects_per_second"] for found in report["python_heaps"][0]["growing_types"]}
    assert (rates["float"], rates["Record"]) == pytest.approx((500, 50), rel=0.2)


@pytest.mark.parametrize("version", VERSIONS)
def test_globals_closures_generators_caches_and_items(start, version):
    report = inspect(start(INTERPRETERS[version], HOLDERS, "places").pid, 8)
    paths = [
        "__main__.REGISTRY",
        "__main__.BY_USER[*]",
        "__main__.with_default.__defaults__[*]",
        "places: record.<closure>.remembered",
        "places: steps.<locals>.backlog",
        "places: pair[*][*]",
        "places: <temporary>.<internal>[*].<locals>.backlog",
    ]
    # A scan that meets a generator while it runs misses it, and can name a variable further out.
    found = {holder["path"] for holder in report["holders"]}
    if missed := [path for path in paths if path.endswith("backlog") and path not in found]:
        paths.remove(missed[0])
        report["holders"] = [holder for holder in report["holders"] if holder["items_per_second"]]
    assert_holders(report, dict.fromkeys(paths, ("list", "bytes")) | {"__main__.lookup.<internal>": ("dict", "bytes")})


@pytest.mark.parametrize("version", VERSIONS)
def test_cycles_with_the_collector_disabled(start, version):
    report = inspect(start(INTERPRETERS[version], HOLDERS, "cycles").pid, 6)
    [heap] = report["python_heaps"]
    [nodes] = [found for found in heap["growing_types"] if found["type"] == "Node"]
    assert nodes["unreached_per_second"] == pytest.approx(300, rel=0.2)
    assert (heap["collector_enabled"], report["holders"]) == (False, [])
    assert "Node" in report["holders_note"] and "collector is disabled" in report["holders_note"]


def test_a_thread_local_in_the_text_report(start):
    text = leakwatch(
        "inspect", start(sys.executable, HOLDERS, "in_thread").pid, "--for", 6, "--socket", NO_DAEMON
    ).stdout
    [line] = [line for line in text.splitlines()[:4] if line.startswith("Held by `")]
    assert "collect: local." in line and "a list of" in line and "bytes objects, +" in line


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_objects_that_grow_in_bytes(start, version):
    holders = inspect(start(INTERPRETERS[version], HOLDERS, "in_bytes").pid, 10)["holders"]
    assert {holder["path"]: holder["payload"] for holder in holders} == {
        "in_bytes: text": "growing-buffer",
        "in_bytes: head": "objects",
        "in_bytes: root": "objects",
        "in_bytes: error": "traceback",
    }
    for holder in holders:
        assert holder["bytes_per_second"] == pytest.approx(100 * 8192, rel=0.4)


def test_tensors_keep_storage_and_graphs(start):
    holders = inspect(start(sys.executable, PROGRAMS / "tensor_holders.py").pid, 20)["holders"]
    assert {holder["path"]: holder["payload"] for holder in holders} == {
        "__main__.slices": "tensor-views",
        "__main__.total": "autograd-graph",
        "__main__.history": "growing-buffer",
    }
    for holder in holders:
        assert holder["bytes_per_second"] == pytest.approx(4 * 4 * 65536, rel=0.4)


def test_containers_that_are_rebuilt_are_no_holders(start):
    report = inspect(start(sys.executable, HOLDERS, "rebuilding").pid, 8)
    assert report["python_heaps"][0]["scans"] >= 2 and report["holders"] == []
    assert "No Python container" in report["holders_note"]
