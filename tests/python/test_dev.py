"""The build driver: what it counts as a pass, and what it may skip."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools.driver import apt, cli, cuda, gpu_tests, rust, tally, tidy
from tools.driver.tally import Tally

DEV = Path(__file__).parents[2] / "dev"


def test_counts_pytest_cases(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_a(): pass\n"
        "def test_b(): pass\n"
        "def test_fails(): assert False\n"
        "def test_errs(no_such_fixture): pass\n"
        "def test_skips(): pytest.skip()\n"
    )
    assert tally.pytest(Path(sys.executable), [tmp_path], 60) == Tally(2, 2, 1)


@pytest.mark.parametrize("script", ["kill -KILL $$", "exec sleep 60"])
def test_a_crash_or_a_hang_is_a_failure(script):
    assert tally.googletest(["sh", "-c", script], 0.2) == Tally(failed=1)


@pytest.mark.parametrize(
    ("gpu", "case", "expected"),
    [
        (False, "<testcase/>", Tally(skipped=5)),
        (True, "<testcase/>", Tally(passed=3, skipped=2)),
        (True, '<testcase result="skipped"/>', Tally(passed=1, failed=2, skipped=4)),
    ],
)
def test_gpu_cases_pass_only_by_running_on_a_gpu(tmp_path, monkeypatch, gpu, case, expected):
    for name in ("warploom", "backend_test", "engine_test"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{case}' > \"${{GTEST_OUTPUT#xml:}}a.xml\"")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))  # No compiler, and no compute-sanitizer.
    monkeypatch.setattr(cuda, "gpu_present", lambda: gpu)
    monkeypatch.setattr(tally, "pytest", lambda *arguments: Tally(passed=1))
    assert gpu_tests.run_prebuilt(tmp_path) == expected


def test_clang_tidy_runs_again_only_when_an_input_changes(tmp_path, capsys):
    program = Path(sys.executable).with_name("clang-tidy")
    if not program.exists():
        pytest.skip("this Python environment has no clang-tidy")

    def check(root):
        units = [tidy.Unit(root / "src/a.cpp", "c++", (f"-I{root}/src",))]
        passes = tidy.check(program, units, root, tmp_path / "passed")
        return passes, "clang-tidy src/a.cpp" in capsys.readouterr().err

    first, second = tmp_path / "first", tmp_path / "with space"
    (first / "src").mkdir(parents=True)
    shutil.copy(DEV.with_name(".clang-tidy"), first)
    (first / "src/a.cpp").write_text('#include "a.h"\n')
    (first / "src/a.h").write_text("void good_name();\n")
    shutil.copytree(first, second)
    assert check(first) == (True, True)
    assert check(second) == (True, False)
    (second / "src/a.h").write_text("void BadName();\n")
    assert check(second) == (False, True)
    assert check(second) == (False, True)


def test_names_what_a_prebuilt_folder_lacks(tmp_path):
    command = [sys.executable, DEV, "test", "--gpu", "--prebuilt", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"{tmp_path} lacks warploom" in result.stderr


@pytest.mark.parametrize("command", ["run", "test", "lint"])
def test_without_root_one_command_installs_everything(tmp_path, monkeypatch, capsys, command):
    answers = {
        "apt-get": "exit 1",
        "dpkg-query": "echo g++ installed",
        "apt-cache": "[ $1 = search ] && echo rustc-web - Rust || echo Version: 1.999",
    }
    for name, script in answers.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(apt, "_as_root", lambda: None)
    monkeypatch.setattr(rust, "_find", lambda: None)
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    monkeypatch.setattr(sys, "argv", ["dev", command])
    assert cli.main() == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if "sudo" in line]
    words = set(line.replace("'", " ").split())
    assert words >= {"cmake", "rustc-web", "cargo-web", "python3-venv"}
    assert "g++" not in words
