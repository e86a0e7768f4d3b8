"""A program that was written against a release works with every later one.

`tests/interfaces` records what such a program may use. Lines are only ever added to it.
"""

import importlib
import subprocess
from types import SimpleNamespace

import pytest
from harness import interfaces
from harness.interfaces import ROOT
from harness.server import Server

HEADERS = ROOT / "include/warploom"
UPKEEP = ROOT / "bindings/rust/src/upkeep.rs"


def recorded(name):
    return (ROOT / f"tests/interfaces/{name}.txt").read_text().splitlines()


def check(name, lines):
    gone, new = sorted({*recorded(name)} - {*lines}), sorted({*lines} - {*recorded(name)})
    assert gone == [], "programs rely on these, so they must stay"
    if new:
        pytest.fail("\n".join([f"append to tests/interfaces/{name}.txt:", *new]), pytrace=False)


def test_c():
    check("c", interfaces.c((HEADERS / "warploom.h").read_text()))


def test_cpp():
    check("cpp", interfaces.cpp((HEADERS / "warploom.hpp").read_text()))


def test_rust():
    private = ("ffi", "handle", "inbox")
    files = [file for file in ROOT.glob("bindings/rust/src/*.rs") if file.stem not in private]
    check("rust", [line for file in files for line in interfaces.rust(file.read_text())])


def test_python(wl):
    modules = [wl, *(importlib.import_module(f"warploom.{name}") for name in ("ops", "memory"))]
    check("python", [line for module in modules for line in interfaces.python(module)])


def test_flags(warploom):
    check("flags", interfaces.flags(warploom))


def test_flags_that_help_does_not_show(warploom):
    """An unknown flag is named before anything starts."""
    command = [warploom, "serve", *recorded("hidden_flags"), "--unknown"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "argument was not expected: --unknown;" in result.stderr


def test_routes(warploom):
    """A 405 names a path's method without running it."""
    with Server(warploom, None, "--enable-admin") as server:
        for method, path in map(str.split, recorded("routes")):
            response = server.request("PATCH", path)
            assert response.status_code == 405, path
            if response.headers["Allow"] != method:
                assert server.request(method, path).status_code not in (404, 405), path


@pytest.mark.parametrize(
    ("read", "file", "old", "new", "breaks"),
    [
        (interfaces.c, "warploom.h", "int32_t threads;", "int64_t threads;", True),
        (interfaces.c, "warploom.h", "int32_t threads;", "int32_t more; int32_t threads;", True),
        (interfaces.c, "warploom.h", "} warploom_stats;", "int64_t more; } warploom_stats;", False),
        (interfaces.c, "warploom.h", "} warploom_tensor;", "int more; } warploom_tensor;", True),
        (interfaces.c, "warploom.h", "warploom_free(void*", "warploom_free(char*", True),
        (interfaces.c, "warploom.h", "FINISH_STOP = 1", "FINISH_STOP = 7", True),
        (interfaces.cpp, "warploom.hpp", "void cancel(RequestId id)", "void cancel()", True),
        (interfaces.rust, "../../bindings/rust/src/engine.rs", "pub fn cancel", "fn cancel", True),
        (interfaces.rust, "../../bindings/rust/src/engine.rs", "steps: u64", "steps: u32", True),
        (
            interfaces.rust,
            UPKEEP,
            "pub struct Tensor",
            "#[non_exhaustive]\npub struct Tensor",
            True,
        ),
    ],
)
def test_a_change_is_noticed(read, file, old, new, breaks):
    text = (HEADERS / file).read_text()
    before, after = set(read(text)), set(read(text.replace(old, new)))
    assert before != after
    assert bool(before - after) == breaks


@pytest.mark.parametrize("changed", [lambda x, *, y: 0, lambda x, y, /: 0, lambda x, y, z: 0])
def test_a_change_in_python_is_noticed(changed):
    def lines(function):
        return interfaces.python(SimpleNamespace(__name__="m", __all__=["f"], f=function))

    assert lines(lambda x, y: 0) == ["m.f(x, y)"]
    assert "m.f(x, y)" not in lines(changed)
