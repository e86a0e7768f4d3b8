"""The packages, as someone without the checkout uses them."""

import json
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness.server import Server

from tools.driver import tiny_model, wheel

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "Once upon a time"


def output(*command, **options):
    options |= {"check": True, "stdout": subprocess.PIPE, "text": True, "timeout": 300}
    return subprocess.run(command, **options).stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def served(warploom, model):
    """The lines that an example prints. Each token is a letter, and its id is that byte."""
    with Server(warploom, model) as server:
        text = server.complete(prompt=PROMPT, temperature=0, max_tokens=16)["choices"][0]["text"]
    assert len(set(text)) > 3
    return [text, " ".join(map(str, text.encode()))]


def test_bundle_is_small_and_needs_only_the_runtimes(packages, model, served):
    assert (packages.dist / f"{packages.bundle.name}.tar.gz").stat().st_size < 40e6
    program = packages.bundle / "bin/warploom"
    needed = {Path(line.split()[0]).name for line in output("ldd", program).splitlines()}
    runtimes = ("linux-vdso.", "ld-linux", "libc.", "libm.", "libgcc_s.", "libstdc++.")
    assert [name for name in needed if not name.startswith(runtimes)] == []
    reply = output(program, "run", model, PROMPT, "--temperature=0", "--max-tokens=16", env={})
    assert reply.strip() == served[0]


def test_checksums_cover_every_file(packages):
    checked = output("sha256sum", "--check", "SHA256SUMS", cwd=packages.dist).splitlines()
    assert len(checked) == len(list(packages.dist.iterdir())) - 1 == 8


def test_packages_hold_licences_and_a_true_manifest(packages):
    documents = packages.bundle / "share/doc/warploom"
    assert "Boost Software License" in (documents / "licenses/boost/copyright").read_text()
    assert list(documents.glob("licenses/crates/onig_sys-*/oniguruma/COPYING"))
    names = zipfile.ZipFile(packages.wheel).namelist()
    assert any("licenses/crates/tokenizers-" in name for name in names)
    manifest = json.loads((documents / "manifest.json").read_text())
    program = packages.bundle / "bin/warploom"
    assert manifest["version"] in output(program, "--version")
    has_kernels = b"cuModuleLoadData" in program.read_bytes()
    assert bool(manifest["architectures"]) == has_kernels


def test_cpp_project_finds_the_sdk(sdk, model, served, tmp_path):
    source = shutil.copytree(EXAMPLES / "cpp", tmp_path / "source")
    output("cmake", "-GNinja", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={sdk}")
    output("cmake", "--build", tmp_path / "build")
    assert output(tmp_path / "build/generate", model, PROMPT).splitlines() == served


def test_c_program_builds_with_pkg_config(sdk, model, served, tmp_path):
    flags = output("pkg-config", "--cflags", "--libs", sdk / "lib/pkgconfig/warploom.pc")
    output("cc", EXAMPLES / "c/generate.c", *shlex.split(flags), "-o", tmp_path / "generate")
    reply = output(tmp_path / "generate", model, PROMPT, env={"LD_LIBRARY_PATH": str(sdk / "lib")})
    assert reply.splitlines() == served


def test_wheel_generates_in_a_new_environment(packages, model, served, tmp_path):
    programs = wheel.install(packages.wheel, tmp_path)
    reply = output(programs / "python", EXAMPLES / "python/generate.py", model, PROMPT)
    assert reply.splitlines() == served
    flags = ["--temperature=0", "--max-tokens=16"]
    assert output(programs / "warploom", "run", model, PROMPT, *flags).strip() == served[0]
