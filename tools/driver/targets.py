"""The platforms that a build can be for."""

import platform
from dataclasses import dataclass
from pathlib import Path

from .paths import BUILD, ROOT


@dataclass(frozen=True)
class Target:
    name: str
    platform: str  # In the names of packages.
    triple: str | None = None  # Rust's name for it, as in its toolchain file.
    compilers: tuple[str, ...] = ()  # Debian's packages, like the next.
    emulator: tuple[str, ...] = ()
    program: str = "bin/warploom"

    @property
    def toolchain(self) -> Path:
        return ROOT / f"cmake/toolchains/{self.name}.cmake"

    @property
    def folder(self) -> Path:
        return BUILD / self.name if self.triple else BUILD


NATIVE = Target("native", f"linux-{platform.machine()}")
WINDOWS = Target(
    "windows",
    "windows-x86_64",
    "x86_64-pc-windows-gnu",
    ("g++-mingw-w64-x86-64-posix", "nasm"),
    ("wine", "wine64"),
    "bin/warploom.exe",
)
ARM64 = Target(
    "linux-arm64",
    "linux-aarch64",
    "aarch64-unknown-linux-gnu",
    ("g++-aarch64-linux-gnu", "libc6-dev-arm64-cross"),
    ("qemu-user",),
)
ALL = (NATIVE, WINDOWS, ARM64)
# An Arm64 machine needs no cross compiler for itself.
BY_NAME = {target.name: NATIVE if target.platform == NATIVE.platform else target for target in ALL}
