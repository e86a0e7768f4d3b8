"""The rules for src/ that no compiler holds it to."""

import re

from tools.driver.paths import ROOT


def ranks_of_folders():
    """Folders that share a row of the table may include those before them in it."""
    section = (ROOT / "docs/architecture.md").read_text().split("## ")[1]
    cells = re.findall(r"^\| (`[^|]+) \|", section, re.MULTILINE)
    return {name: rank for rank, name in enumerate(re.findall(r"\w+", " ".join(cells)))}


def test_a_folder_includes_only_those_above_it():
    ranks = ranks_of_folders()
    assert set(ranks) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    wrong = [
        f"{file.relative_to(ROOT)} includes {included}"
        for folder, rank in ranks.items()
        for file in (ROOT / "src" / folder).rglob("*")
        if file.suffix in {".h", ".cpp", ".cuh", ".cu"}
        for included in re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE)
        if ranks.get(included, 0) > rank
    ]
    assert wrong == []


def test_no_wait_can_miss_its_wake_up_on_windows():
    """There GCC 12's library builds all these on one wait that has a race. Use base/workers.h."""
    racy = r"condition_variable_any|stop_callback|std::(?:\w+_semaphore|latch|barrier)"
    users = {
        file.relative_to(ROOT / "src").as_posix()
        for file in (ROOT / "src").rglob("*")
        if file.suffix in {".h", ".cpp"} and re.search(racy, file.read_text())
    }
    assert users <= {"transfer/transfer.cpp"}  # It runs only on Linux.
