"""Debian's and Ubuntu's packages."""

import functools
import os
import platform
import shutil
import sys
from collections.abc import Sequence

from .commands import HOUR_S, DevError, capture, run, say, show

BUILD_PACKAGES = (
    "ca-certificates",
    "ccache",
    "cmake",
    "g++",
    "libboost-dev",
    "libcli11-dev",
    "libfmt-dev",
    "libgmock-dev",
    "libgtest-dev",
    "librapidcheck-dev",
    "libspdlog-dev",
    "libucx-dev",
    "make",
    "ninja-build",
    "nlohmann-json3-dev",
    "pkg-config",
)
TEST_PACKAGES = ("iproute2", "openmpi-bin")


def available() -> bool:
    return shutil.which("apt-get") is not None


@functools.cache
def _as_root() -> list[str] | None:
    """What makes a command run as root, or None if nothing does."""
    if os.geteuid() == 0:
        return []
    can_ask = sys.stdin.isatty() and shutil.which("sudo") is not None
    return ["sudo"] if can_ask or capture(["sudo", "-n", "true"]).returncode == 0 else None


@functools.cache
def update_lists() -> None:
    if (root := _as_root()) is not None:
        run([*root, "apt-get", "update", "-qq"], HOUR_S)


def missing(packages: Sequence[str]) -> list[str]:
    """Other systems are left to their owners, so nothing is missing there."""
    if not (packages and available()):
        return []
    listing = capture(["dpkg-query", "-W", "-f", "${Package} ${db:Status-Status}\n", *packages])
    return [name for name in packages if f"{name} installed" not in listing.stdout.splitlines()]


def missing_browser() -> list[str]:
    """For the page's tests. Ubuntu has Chromium only as a snap, which is left to its owner."""
    on_debian = available() and platform.freedesktop_os_release()["ID"] == "debian"
    return ["chromium"] if on_debian and shutil.which("chromium") is None else []


def ensure(packages: Sequence[str]) -> None:
    if not (wanted := missing(list(dict.fromkeys(packages)))):
        return
    install = ["apt-get", "install", "-y", "--no-install-recommends", *wanted]
    if (root := _as_root()) is None:
        raise DevError(
            "packages are missing, and only root may install them. Run this, then try again:\n"
            f"  sudo sh -c 'apt-get update && {show(install)}'"
        )
    say(f"installing {', '.join(wanted)}")
    update_lists()
    run([*root, "env", "DEBIAN_FRONTEND=noninteractive", *install], HOUR_S)
