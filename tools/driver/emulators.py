"""Runs programs that were built for another platform."""

import tempfile
from pathlib import Path

from .commands import MINUTE_S, output_of, run, say
from .paths import CACHE
from .targets import ARM64, WINDOWS, Target

_PREFIX = CACHE / "wine"
_WINE = [
    "env",
    f"WINEPREFIX={_PREFIX}",
    "WINEDEBUG=-all",
    "WINEDLLOVERRIDES=mscoree,mshtml,winemenubuilder.exe=",  # Asks for no downloads, adds no menus.
    "LC_ALL=C.UTF-8",
    "wine",
]
# Windows 10 has this library and Rust imports it, but Wine 8 lacks it.
_RANDOM_LIBRARY = _PREFIX / "drive_c/windows/system32/bcryptprimitives.dll"
_RANDOM_EXPORTS = "EXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def _make_wine_prefix() -> None:
    say(f"making a Wine prefix in {_PREFIX}")
    CACHE.mkdir(parents=True, exist_ok=True)
    run([*_WINE, "wineboot", "--init"], 10 * MINUTE_S)
    if not _RANDOM_LIBRARY.exists():
        with tempfile.TemporaryDirectory() as scratch:
            (exports := Path(scratch, "exports.def")).write_text(_RANDOM_EXPORTS)
            output_of(["x86_64-w64-mingw32-gcc-posix", "-shared", exports, "-o", _RANDOM_LIBRARY])


def launcher(target: Target) -> list[str]:
    """What goes before a program of `target` in a command."""
    if target == WINDOWS:
        if not _RANDOM_LIBRARY.exists():
            _make_wine_prefix()
        return list(_WINE)
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if target == ARM64 else []
