"""Runs other programs, each with a time limit. Their output goes to stderr."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .paths import ROOT

Command = Sequence[str | Path]

MINUTE_S = 60
HOUR_S = 3600
TIMED_OUT = 124  # As timeout(1) reports it.
_CLEAN_UP_S = 10
_JOB_BYTES = 2 << 30


class DevError(Exception):
    """Ends ./dev with a message that names the cause and the remedy."""


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def show(command: Command) -> str:
    return shlex.join(map(str, command))


def parallel_jobs() -> int:
    """How many compilers the cores and the memory can carry."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory_bytes // _JOB_BYTES))


def status_of(
    command: Command, timeout_s: float, *, env: Mapping[str, str] | None = None, cwd: Path = ROOT
) -> int:
    """Runs a command and returns its exit status. Standard input is left for `./dev run`."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
    except OSError as error:
        raise DevError(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        try:
            return process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            say(f"stopped after {timeout_s} s: {show(command)}")
            process.send_signal(signal.SIGINT)  # Lets Ninja and pytest end what they started.
            try:
                process.wait(_CLEAN_UP_S)
            except subprocess.TimeoutExpired:
                process.kill()
            return TIMED_OUT


def run(command: Command, timeout_s: float, *, cwd: Path = ROOT) -> None:
    if status := status_of(command, timeout_s, cwd=cwd):
        raise DevError(f"this failed with status {status}: {show(command)}")


def capture(
    command: Command, timeout_s: float = MINUTE_S, *, cwd: Path = ROOT
) -> subprocess.CompletedProcess[str]:
    """Collects a command's output. A program that is missing or too slow counts as failing."""
    try:
        return subprocess.run(
            command,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def output_of(command: Command, timeout_s: float = MINUTE_S, *, cwd: Path = ROOT) -> str:
    """The standard output of a command that must succeed."""
    result = capture(command, timeout_s, cwd=cwd)
    if result.returncode:
        raise DevError(
            f"this failed with status {result.returncode}: {show(command)}\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout
