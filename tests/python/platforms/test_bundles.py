"""What each platform's bundle holds, and what it needs."""

import json
import re
import subprocess

import pytest

from tools.driver import architectures

FATBIN = bytes.fromhex("50ed55ba")
# Every Windows 10 has these.
SYSTEM_DLLS = re.compile(
    r"(advapi32|bcrypt|bcryptprimitives|combase|crypt32|iphlpapi|kernel32|ktmw32|msvcrt|mswsock"
    r"|netapi32|ntdll|ole32|oleaut32|pdh|powrprof|propsys|psapi|rpcrt4|secur32|shell32|userenv"
    r"|ws2_32|api-ms-win-core-[\w-]+)\.dll"
)


def headers(objdump, file):
    return subprocess.check_output([objdump, "-p", file], text=True, timeout=60)


@pytest.mark.parametrize("platform", ["linux", "windows", "arm64"])
def test_has_every_gpus_kernels_within_100_mb(platform, request, report):
    bundle = request.getfixturevalue(platform)
    report(megabytes=bundle.archive.stat().st_size / 1e6)
    assert bundle.archive.stat().st_size < 100e6
    manifest = json.loads((bundle.root / "share/doc/warploom/manifest.json").read_text())
    assert manifest["architectures"] == architectures.names(architectures.ALL)
    assert manifest["platform"] in bundle.archive.name
    for file in (bundle.root / "bin").iterdir():
        assert FATBIN in file.read_bytes()


@pytest.mark.parametrize("name", ["warploom.exe", "warploom.dll"])
def test_windows_needs_no_runtime(windows, name):
    listing = headers("x86_64-w64-mingw32-objdump", windows.root / "bin" / name)
    imports = {library.lower() for library in re.findall(r"DLL Name: (\S+)", listing)}
    assert "kernel32.dll" in imports
    assert [library for library in imports if not SYSTEM_DLLS.fullmatch(library)] == []


def test_the_dll_exports_the_c_api(windows):
    """AWS-LC marks its entropy source for export, under its version's prefix, and ld obeys."""
    listing = headers("x86_64-w64-mingw32-objdump", windows.root / "bin/warploom.dll")
    table = listing.partition("[Ordinal/Name Pointer] Table")[2].partition("\n\n")[0]
    header = (windows.root / "include/warploom/warploom.h").read_text()
    declared = re.findall(r"^WARPLOOM_API [^(]*?(warploom_\w+)\(", header, re.MULTILINE)
    assert sorted(re.findall(r"\] (?!aws_lc_[0-9_]+jent_)(\S+)", table)) == sorted(declared) != []


def test_arm64_needs_only_the_runtimes(arm64):
    listing = headers("aarch64-linux-gnu-objdump", arm64.root / "bin/warploom")
    needed = set(re.findall(r"NEEDED\s+([\w+-]+)", listing))
    assert {"libc"} <= needed <= {"ld-linux-aarch64", "libc", "libm", "libgcc_s", "libstdc++"}
