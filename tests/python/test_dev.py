"""The build driver: what it counts as a pass, and what it may skip."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tools.driver import (
    apt,
    architectures,
    build,
    cli,
    cuda,
    gpu_tests,
    host_tests,
    packages,
    rust,
    tally,
    tidy,
    tiny_model,
)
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
    for name in ("warploom", "draft_probe", "gpu_fault", "backend_test", "engine_test"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{case}' > \"${{GTEST_OUTPUT#xml:}}a.xml\"")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))  # No compiler, and no compute-sanitizer.
    monkeypatch.setattr(cuda, "gpu_present", lambda: gpu)
    monkeypatch.setattr(tally, "pytest", lambda *arguments: Tally(passed=1))
    assert gpu_tests.run_prebuilt(tmp_path) == expected


def test_a_host_is_checked_with_a_gpu_for_each_rank_and_timed(tmp_path, monkeypatch):
    report = 'echo "<testcase/>" > "${GTEST_OUTPUT#xml:}a.xml"; test $WARPLOOM_TEST_GPUS = 4'
    bench = f'echo "$@" >> {tmp_path}/calls; case "$*" in *prefill*) exit 1; esac'
    scripts = {"warploom": bench, "backend_test": report, "engine_test": "false"}
    scripts |= {"draft_probe": "", "gpu_fault": ""}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("WARPLOOM_TEST_GPUS", "1")
    monkeypatch.setattr(cuda, "gpu_present", lambda: True)
    monkeypatch.setattr(tally, "pytest", lambda *arguments: Tally(passed=1))
    assert gpu_tests.run_prebuilt(tmp_path, 4) == Tally(passed=2, failed=1)
    assert (tmp_path / "calls").read_text().count("--tensor-parallel-size 4") == 3


@pytest.mark.parametrize(("bad_shard", "expected"), [(9, Tally(passed=1)), (5, Tally(failed=1))])
def test_a_finding_in_any_shard_fails_the_sanitizer(tmp_path, monkeypatch, bad_shard, expected):
    report = 'echo "<testcase/>" > "${GTEST_OUTPUT#xml:}a.xml"'
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(f"#!/bin/sh\n{report}\ntest $GTEST_SHARD_INDEX != {bad_shard}")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(cuda, "gpu_present", lambda: True)
    assert gpu_tests._sanitize(tmp_path, "racecheck") == expected


@pytest.mark.parametrize("sanitize", [False, True])
def test_the_users_filter_reaches_googletest(tmp_path, monkeypatch, capfd, sanitize):
    (tmp_path / "ctest").write_text('#!/bin/sh\necho "filter $GTEST_FILTER"')
    (tmp_path / "ctest").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GTEST_FILTER", "Mine.*")
    host_tests._ctest(tmp_path, (), sanitize=sanitize)
    assert "filter Mine.*\n" in capfd.readouterr().err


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
    monkeypatch.setattr(rust, "find", lambda triple=None: None)
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    monkeypatch.setattr(sysconfig, "get_path", lambda *arguments: str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["dev", command])
    assert cli.main() == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if "sudo" in line]
    words = set(line.replace("'", " ").split())
    assert words >= {"cmake", "make", "rustc-web", "cargo-web", "python3-venv", "python3-dev"}
    assert "g++" not in words


def dev(*arguments, cwd):
    return subprocess.run([sys.executable, DEV, *arguments], cwd=cwd, timeout=600).returncode


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=60, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("90-real;100-real", {90, 100}),
        ("Ada,hopper", {89, 90}),
        ("90a", {90}),
        ("none", set()),
        ("90-virtual", {90}),
    ],
)
def test_reads_architectures(text, expected):
    assert architectures.parse(text) == expected


@pytest.mark.parametrize(
    "flag", ["--arch=volta", "--arch=70-real", "--arch=91", "--arch=", "--job=2", "-j0", "-DX"]
)
def test_a_bad_option_builds_nothing(tmp_path, flag):
    assert dev("build", "--build-dir=out", flag, cwd=tmp_path) == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flag", "capabilities"), [("--arch=ampere", "80;86;87"), ("--cuda", "75;80;86;87;89;90")]
)
def test_architectures_reach_cmake(tmp_path, flag, capabilities):
    commands = output(sys.executable, DEV, "build", flag, f"--build-dir={tmp_path}", "--dry-run")
    assert f"-DWARPLOOM_CUDA=ON '-DWARPLOOM_ARCHITECTURES={capabilities}'" in commands


@pytest.mark.parametrize("target", ["native", "windows"])
def test_the_matrix_has_a_bundle_for_each_family_and_one_for_all(tmp_path, capfd, target):
    flags = ["--matrix", f"--target={target}", "--dry-run", "--build-dir=out"]
    assert dev("package", "bundle", *flags, cwd=tmp_path) == 0
    commands, messages = capfd.readouterr()
    lists = ["75", "80;86;87", "89", "90", "100;103;110;120;121"]
    assert re.findall(r"ARCHITECTURES=([0-9;]+)", commands) == [*lists, ";".join(lists)]
    names = ["turing", "ampere", "ada", "hopper", "blackwell", "all"]
    assert re.findall(r": bundle (\w+)", messages) == names
    assert commands.count("toolchains/windows.cmake") == (6 if target == "windows" else 0)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["package", "wheel", "--target=windows"], "makes only bundles"),
        (["package", "all", "--matrix"], "makes only bundles"),
        (["package", "bundle", "--matrix", "--arch=ada"], "chooses the architectures"),
        (["build", "--sanitize", "--target=windows"], "only for this machine"),
    ],
)
def test_names_options_that_do_not_go_together(tmp_path, capfd, command, cause):
    assert dev(*command, "--dry-run", cwd=tmp_path) == 1
    assert cause in capfd.readouterr().err


def test_native_leaves_out_old_cards_and_serves_later_ones(monkeypatch):
    monkeypatch.setattr(architectures.cuda, "capabilities", lambda: [61, 70, 86, 130])
    assert architectures.native() == {86, 121}


def test_a_dry_run_and_a_refused_clean_change_nothing(tmp_path):
    (tmp_path / "thesis.txt").touch()
    flags = ["--dry-run", "--build-dir=out", "--dist-dir=dist", "--nvtx"]
    assert dev("package", "all", *flags, cwd=tmp_path) == 0
    assert dev("build", "--clean", "--build-dir=.", cwd=tmp_path) == 1
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    "command", [["package", "all", "--dist-dir=out/dist"], ["install", "--prefix=out"]]
)
def test_nothing_ships_into_the_build_folder(tmp_path, capfd, command):
    assert dev(*command, "--build-dir=out", "--dry-run", cwd=tmp_path) == 1
    assert "a folder outside it" in capfd.readouterr().err


def test_checksums_of_other_files_are_kept(tmp_path):
    for name in ("other.tar", "warploom-gone"):
        (tmp_path / name).write_text(name)
    (tmp_path / "SHA256SUMS").write_text(
        output("sha256sum", "other.tar", "warploom-gone", cwd=tmp_path)
    )
    (tmp_path / "warploom-gone").rename(tmp_path / "warploom-new")
    packages._write_checksums(tmp_path)
    checked = output("sha256sum", "--check", "SHA256SUMS", cwd=tmp_path)
    assert checked.splitlines() == ["other.tar: OK", "warploom-new: OK"]


@pytest.fixture
def built(warploom):
    """The build folder under test."""
    folder = warploom.parents[1]
    if not (build.cmake_cache(folder) and (folder / "lib/libwarploom.so").exists()):
        pytest.skip("the program is not in a build folder that has the library")
    return folder


def test_the_installed_program_answers(built, tmp_path):
    flags = ["--as-configured", f"--build-dir={built}", "--prefix=a b"]
    assert dev("install", *flags, cwd=tmp_path) == 0
    assert (tmp_path / "a b/include/warploom/warploom.h").exists()
    model = tiny_model.write(tmp_path / "model")
    arguments = ["run", model, "Hello", "--temperature=0", "--max-tokens=16"]
    reply = output(tmp_path / "a b/bin/warploom", *arguments, env={}).strip()
    assert len(reply) == 16
    assert reply == output(built / "bin/warploom", *arguments, env={}).strip()


def test_a_second_build_changes_no_file(built, tmp_path):
    def times():
        files = [built / name for name in ("CMakeCache.txt", "configured-with.json")]
        files += [file for name in ("bin", "lib", "src") for file in (built / name).rglob("*")]
        return {file: file.stat().st_mtime_ns for file in files}

    arch = ",".join(map(str, build.configured_architectures(built))) or "none"
    command = ["build", f"--build-dir={built}", f"--arch={arch}"]
    if "--preset" in output(sys.executable, DEV, *command, "--dry-run"):
        pytest.skip("the folder has other options, so this would compile")
    before = times()
    assert dev(*command, cwd=tmp_path) == 0
    assert times() == before


@pytest.mark.usefixtures("built")
def test_doctor_tells_found_from_missing(tmp_path, monkeypatch, capfd):
    assert dev("doctor", cwd=tmp_path) == 0
    assert "found   CMake" in capfd.readouterr().out
    monkeypatch.setenv("PATH", str(tmp_path))
    assert dev("doctor", cwd=tmp_path) == 1
    [line] = [line for line in capfd.readouterr().out.splitlines() if "CMake" in line]
    assert line.startswith("MISSING")
    assert line.endswith("cmake")


def test_options_reach_cmake_and_dropped_ones_leave_it(tmp_path):
    def configure(*flags):
        arguments = cli._parser().parse_args(["build", f"--build-dir={tmp_path}/a b", *flags])
        build.configure(options := cli.build_flags.read(arguments))
        assert (options.folder / "compile_commands.json").exists()
        return build.cmake_cache(options.folder)

    flags = ["--arch=none", "--build-type=Debug", f"--nccl-root={tmp_path}", "-DA=1", "-DA=2"]
    cache = configure(*flags, "--generator=Ninja")
    names = ("WARPLOOM_CUDA", "CMAKE_BUILD_TYPE", "NCCL_ROOT", "A")
    assert [cache.get(name) for name in names] == ["OFF", "Debug", str(tmp_path), "2"]
    cache = configure("--arch=none")
    assert [cache.get(name) for name in names] == ["OFF", "Release", None, None]
