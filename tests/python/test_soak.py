"""A few seconds of `./dev soak`."""

import subprocess
import sys
from pathlib import Path

import pytest

DEV = Path(__file__).resolve().parents[2] / "dev"


def soak(folder):
    command = [sys.executable, DEV, "soak", "--minutes=0.03", "--device=cpu", "--prebuilt", folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.sanitize
def test_every_reply_under_stress_is_the_idle_servers(warploom):
    result = soak(warploom.parent)
    assert result.returncode == 0, result.stderr


def test_it_notices_a_server_that_rounds_otherwise(warploom, tmp_path):
    (program := tmp_path / "warploom").write_text(
        '#!/bin/sh\ncase "$*" in *--enable-admin*) more=--kv-cache-dtype=fp8;; esac\n'
        f'exec "{warploom}" "$@" $more\n'
    )
    program.chmod(0o755)
    result = soak(tmp_path)
    assert (result.returncode, "but alone" in result.stderr) == (1, True), result.stderr
