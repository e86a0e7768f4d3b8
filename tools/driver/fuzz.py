"""Runs the targets of tests/fuzz under libFuzzer."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import apt, build
from .commands import MINUTE_S, Command, DevError, capture, parallel_jobs, say
from .paths import CACHE, ROOT

_CASES = ROOT / "tests/fuzz/cases"
_TARGETS = sorted(folder.name for folder in _CASES.iterdir())
_PACKAGES = ("clang-19", "libclang-rt-19-dev", "llvm-19")
_INPUT_S = 20  # A second or so, without the instrumentation.


def add_flags(command: argparse.ArgumentParser) -> None:
    flag = command.add_argument
    flag("--only", action="append", choices=_TARGETS, help="this target; may be repeated")
    flag("--minutes", type=float, default=10, help="for each target (default %(default)s)")


def _write_words(file: Path) -> None:
    """The sources' short strings, as a dictionary: keys, names of formats, markers."""
    folders = ("checkpoint", "models", "server", "text")
    sources = (source for folder in folders for source in (ROOT / "src" / folder).rglob("*.cpp"))
    pattern = re.compile(r'"([\w./<>|\[\]=:-]{2,40})"', re.ASCII)
    words = {word for source in sources for word in pattern.findall(source.read_text())}
    file.write_text("".join(f'"{word}"\n' for word in sorted(words)))


def _fuzz(folder: Path, target: str, minutes: float) -> bool:
    (corpus := CACHE / "fuzz" / target).mkdir(parents=True, exist_ok=True)
    seconds = max(round(minutes * MINUTE_S), 1)
    command: Command = [
        *("env", f"FUZZ_TARGET={target}", f"FUZZ_WORDS={folder / 'words'}", folder / "bin/fuzzer"),
        *(f"-max_total_time={seconds}", f"-timeout={_INPUT_S}", "-max_len=8192"),
        *(f"-dict={folder / 'words'}", f"-artifact_prefix={_CASES / target}/"),
        *(f"-report_slow_units={_INPUT_S}", corpus, _CASES / target),
    ]
    result = capture(command, seconds + 30 * MINUTE_S)
    lines = result.stderr.splitlines()
    last = max((n for n, line in enumerate(lines) if re.match(r"#\d+\s", line)), default=0)
    say(f"{target}: " + "\n".join(lines[last:] if result.returncode else lines[last : last + 1]))
    return result.returncode == 0


def main(args: argparse.Namespace) -> None:
    apt.ensure(_PACKAGES)
    folder = build.instrumented("fuzz", "fuzzer")
    _write_words(folder / "words")
    targets = args.only or _TARGETS
    with ThreadPoolExecutor(parallel_jobs()) as pool:
        clean = list(pool.map(lambda target: _fuzz(folder, target, args.minutes), targets))
    if failed := [target for target, is_clean in zip(targets, clean, strict=True) if not is_clean]:
        raise DevError(
            f"{', '.join(failed)} found a fault. Its input is now a test in {_CASES}: "
            "mend the fault, and give the file a telling name"
        )
