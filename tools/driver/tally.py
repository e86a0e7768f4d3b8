"""Counts test cases from the JUnit reports of GoogleTest, CTest and pytest."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from .commands import Command, status_of


@dataclass(frozen=True)
class Tally:
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.passed + other.passed, self.failed + other.failed, self.skipped + other.skipped
        )

    def __str__(self) -> str:
        return f"{self.passed} passed, {self.failed} failed, {self.skipped} skipped"


def _count(case: ElementTree.Element) -> Tally:
    if case.find("failure") is not None or case.find("error") is not None:
        return Tally(failed=1)
    if case.find("skipped") is not None or case.get("result") in ("skipped", "suppressed"):
        return Tally(skipped=1)
    return Tally(passed=1)


def _run(start: Callable[[Path], int]) -> Tally:
    with tempfile.TemporaryDirectory() as reports:
        status = start(Path(reports))
        total = Tally()
        for report in Path(reports).glob("*.xml"):
            try:
                total = sum(map(_count, ElementTree.parse(report).iter("testcase")), total)
            except ElementTree.ParseError:
                total += Tally(failed=1)
    # A crash, a time limit or a sanitizer's finding leaves no failed case in a report.
    return total + Tally(failed=1) if status and not total.failed else total


def googletest(command: Command, timeout_s: float, *, drive: str = "") -> Tally:
    """`command` is a GoogleTest program, or something that runs some. Wine's needs a `drive`."""

    def start(reports: Path) -> int:
        env = {"GTEST_OUTPUT": f"xml:{drive}{reports}/", "GTEST_BRIEF": "1"}
        return status_of(command, timeout_s, env=env)

    return _run(start)


def ctest(folder: Path, pattern: str, timeout_s: float) -> Tally:
    """CTest's tests whose names match, each as one case."""

    def start(reports: Path) -> int:
        flags = ["--output-on-failure", "--no-tests=error", "--output-junit", f"{reports}/all.xml"]
        return status_of(["ctest", "--test-dir", folder, "-R", pattern, *flags], timeout_s)

    return _run(start)


def pytest(python: Path, arguments: Command, timeout_s: float) -> Tally:
    def start(reports: Path) -> int:
        command: Command = [python, "-m", "pytest", "-q", f"--junitxml={reports}/pytest.xml"]
        return status_of([*command, *arguments], timeout_s)

    return _run(start)
