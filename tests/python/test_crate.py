"""The packaged Rust crate, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tools.driver import crate, rust
from tools.driver.paths import ROOT


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    work = tmp_path_factory.mktemp("crate")
    return crate.pack(work, work / "dist")


@pytest.fixture(scope="module")
def unpacked(archive, tmp_path_factory):
    return crate.unpack(archive, tmp_path_factory.mktemp("unpacked") / "with space")


def cargo(folder, *arguments, **env):
    defaults = {"WARPLOOM_SDK": "", "CARGO_TARGET_DIR": folder / "target"}
    return subprocess.run(
        [rust.ensure() / "cargo", *arguments],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in (defaults | env).items()},
        capture_output=True,
        text=True,
        timeout=600,
    )


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "target" not in path.relative_to(folder).parts
    }


def test_an_outside_project_generates_the_servers_tokens(
    archive, sdk, smollm, smollm_server, tmp_path
):
    prompt = "The capital of France is"
    program = crate.build_example(archive, sdk, tmp_path)
    output = subprocess.check_output([program, smollm, prompt], env={}, text=True, timeout=300)
    text, ids = output.removesuffix("\n").rsplit("\n", 1)
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "return_token_ids": True}
    [choice] = smollm_server.complete(**body)["choices"]
    assert (text, list(map(int, ids.split()))) == (choice["text"], choice["token_ids"])


def test_the_crates_own_tests_pass_with_the_sdk_that_pkg_config_finds(unpacked, sdk, tiny_chat):
    env = {"PKG_CONFIG_PATH": sdk / "lib/pkgconfig", "WARPLOOM_TEST_MODEL": tiny_chat}
    # Without this check, a failed search would compile the engine.
    subprocess.run([shutil.which("pkg-config"), "--exists", "warploom"], env=env, check=True)
    result = cargo(unpacked, "test", "--locked", "--lib", "--tests", **env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"ok\. [1-9]\d* passed", result.stdout)) == 2


def test_a_missing_sdk_is_named(unpacked, tmp_path):
    result = cargo(unpacked, "build", "--locked", WARPLOOM_SDK=tmp_path)
    assert result.returncode != 0
    assert f"cannot find {tmp_path}/lib/libwarploom.so.0" in result.stderr


def test_without_an_sdk_the_packaged_sources_are_whole_and_configure(unpacked, tmp_path):
    """Compiling takes minutes, so this CMake has Ninja only plan the build, and then stops it."""
    wrapper = tmp_path / "cmake"
    wrapper.write_text(f"""#!{sys.executable}
import pathlib, subprocess, sys
command = [{shutil.which("cmake")!r}, *sys.argv[1:]]
if "--build" not in command:
    sys.exit(subprocess.call(command))
plan = subprocess.check_output(["ninja", "-C", "build", "-t", "commands", "warploom_shared"])
pathlib.Path({str(tmp_path / "plan")!r}).write_bytes(plan)
sys.exit(1)
""")
    wrapper.chmod(0o755)
    rust.ensure()
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PKG_CONFIG_PATH": ""}
    result = cargo(unpacked, "build", "--locked", PKG_CONFIG_LIBDIR=tmp_path, **env)
    assert (tmp_path / "plan").exists(), result.stderr
    assert "-o lib/libwarploom.so" in (tmp_path / "plan").read_text()

    [engine] = unpacked.glob("target/debug/build/warploom-*/out/target/package/engine")
    for name in ("cmake", "include", "src"):
        assert files_in(engine / name) == files_in(ROOT / name)

    # The bridge lies within a dependent's folder, whose workspace must not claim it.
    (unpacked / "target/Cargo.toml").write_text("[workspace]\n")
    bridge = engine / "src/text/bridge"
    result = cargo(bridge, "locate-project", "--workspace", "--message-format=plain")
    assert result.stdout.strip() == str(bridge / "Cargo.toml"), result.stderr
