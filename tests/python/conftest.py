"""Options and fixtures of the tests that drive the built program."""

import fcntl
import importlib
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.models import GPT2, SMOLLM, fetch
from harness.server import Server, StartError
from harness.tiny import write_config

ROOT = Path(__file__).resolve().parents[2]
collect_ignore = ["platforms"]  # `./dev test --platforms` names it.


def pytest_addoption(parser):
    parser.addoption(
        "--warploom",
        metavar="PATH",
        default=os.environ.get("WARPLOOM_BIN", ROOT / "build/bin/warploom"),
        help="the program to test (default: $WARPLOOM_BIN, else build/bin/warploom)",
    )
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests where they would be skipped"
    )
    parser.addoption(
        "--installed", action="store_true", help="test the installed wheel instead of making one"
    )


def pytest_configure():
    # A sanitizer's own exit status is 1, which would pass for a refusal.
    for name in ("ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS"):
        os.environ[name] = f"exitcode=99:{os.environ.get(name, '')}"
    # A shell's background job ignores Ctrl-C, and so would every program that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several workers, a file stays with one. So does all that needs the packages."""
    if not hasattr(config, "workerinput"):
        return
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its threads spin, and would hold up the other worker.
    for item in items:
        needs_packages = {"packages", "wl"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("packages" if needs_packages else item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Workers share the GPU by a lock on this file, which also covers their fixtures."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("whole_gpu") else fcntl.LOCK_SH)
        return (yield)


@pytest.fixture(scope="session")
def warploom(request):
    path = Path(request.config.getoption("--warploom")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing; run ./dev build or pass --warploom", pytrace=False)
    return path


@pytest.fixture(scope="session")
def smollm():
    return fetch(SMOLLM)


@pytest.fixture(scope="session")
def smollm_server(warploom, smollm):
    """The real model, called "smollm", for every test that needs no flags of its own."""
    with Server(warploom, smollm, "--device", "cpu", "--served-model-name", "smollm") as server:
        yield server


@pytest.fixture(scope="session")
def gpt2():
    return fetch(GPT2)


@pytest.fixture(scope="session")
def packages(warploom, tmp_path_factory):
    """Every package, made once from the program's build folder. `bundle` and `sdk` are unpacked."""
    folder = tmp_path_factory.mktemp("packages")
    dist = folder / "with space"
    flags = ["--as-configured", "--build-dir", warploom.parents[1], "--dist-dir", dist.name]
    command = [sys.executable, ROOT / "dev", "package", "all", *flags]
    subprocess.run(command, cwd=folder, check=True, timeout=1500)
    for archive in dist.glob("*.tar.gz"):
        subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    [bundle], [sdk] = folder.glob("warploom-[0-9]*"), folder.glob("warploom-sdk-*")
    [wheel], [crate] = dist.glob("*.whl"), dist.glob("*.crate")
    return SimpleNamespace(dist=dist, bundle=bundle, sdk=sdk, wheel=wheel, crate=crate)


@pytest.fixture(scope="session")
def sdk(packages):
    return packages.sdk


@pytest.fixture(scope="session")
def site(packages, tmp_path_factory):
    """The wheel, unpacked."""
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(packages.wheel) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.fixture(scope="session")
def wl(request):
    """The Python package."""
    if request.config.getoption("--installed"):
        return pytest.importorskip("warploom")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(request.getfixturevalue("site"))
        return importlib.import_module("warploom")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Needs --random-weights, and takes only token ids."""
    return write_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smollm):
    """Needs --random-weights, and has SmolLM2's tokenizer and chat template."""
    folder = write_config(tmp_path_factory.mktemp("tiny_chat"), vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(smollm / name)
    return folder


@pytest.fixture(scope="session")
def gpu(request, warploom, tmp_path_factory):
    """Skips unless the program starts on a GPU. Under --require-gpu, the test fails by itself."""
    if request.config.getoption("--require-gpu"):
        return
    folder = tmp_path_factory.mktemp("gpu_probe")
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 1, "vocab_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--random-weights", "--dtype", "float16", "--kv-cache-tokens", 1024]
    try:
        with Server(warploom, folder, "--device", "cuda", *flags):
            pass
    except StartError as error:
        pytest.skip(f"no usable GPU: {error}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A value for --device, which PyTorch takes too."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def report(request, record_property):
    """Publishes measured figures: in the output of `pytest -rP`, and in --junitxml."""

    def publish(**figures):
        for name, value in figures.items():
            record_property(name, value)
        print(request.node.name, *(f"{name}={value:.3g}" for name, value in figures.items()))

    return publish
