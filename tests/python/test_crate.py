"""The packaged Rust crate, used from outside the checkout."""

import os
import re
import shutil
import subprocess

import pytest

from tools.driver import crate, rust
from tools.driver.paths import ROOT

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    work = tmp_path_factory.mktemp("crate")
    return crate.pack(work, work / "dist")


@pytest.fixture(scope="module")
def unpacked(archive, tmp_path_factory):
    return crate.unpack(archive, tmp_path_factory.mktemp("unpacked") / "with space")


@pytest.fixture(scope="module")
def expected(smollm_server):
    """The server's reply, as the example prints it."""
    body = {"prompt": PROMPT, "max_tokens": 16, "temperature": 0, "return_token_ids": True}
    [choice] = smollm_server.complete(**body)["choices"]
    return f"{choice['text']}\n{' '.join(map(str, choice['token_ids']))}\n"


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


def test_an_outside_project_generates_the_servers_tokens(archive, sdk, smollm, expected, tmp_path):
    command = [crate.build_example(archive, sdk, tmp_path), smollm, PROMPT]
    assert subprocess.check_output(command, env={}, text=True, timeout=300) == expected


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


@pytest.mark.skipif(not shutil.which("ccache"), reason="it would compile the engine again")
def test_without_an_sdk_the_packaged_sources_build(unpacked, smollm, expected, tmp_path):
    env = {"PKG_CONFIG_PATH": "", "PKG_CONFIG_LIBDIR": tmp_path}
    result = cargo(unpacked, "run", "--locked", "--example", "generate", smollm, PROMPT, **env)
    assert (result.returncode, result.stdout) == (0, expected), result.stderr

    [engine] = unpacked.glob("target/debug/build/warploom-*/out/target/package/engine")
    for name in ("cmake", "include", "src"):
        assert files_in(engine / name) == files_in(ROOT / name)

    # The bridge lies within a dependent's folder, whose workspace must not claim it.
    (unpacked / "target/Cargo.toml").write_text("[workspace]\n")
    bridge = engine / "src/text/bridge"
    result = cargo(bridge, "locate-project", "--workspace", "--message-format=plain")
    assert result.stdout.strip() == str(bridge / "Cargo.toml"), result.stderr
