"""The Python wheel, made from an installation of the engine, which is not compiled again."""

import base64
import hashlib
import re
import sys
import zipfile
from pathlib import Path

from . import licences, python_env
from .commands import HOUR_S, MINUTE_S, run
from .paths import CACHE, ROOT

_TOOLS = CACHE / "wheel-tools"
_DEPENDENCIES = _TOOLS / "dependencies"
_PIP = "pip==24.3.1"


def _pins(*names: str) -> list[str]:
    text = "".join(file.read_text() for file in sorted(ROOT.glob("tools/*.txt")))
    return re.findall(rf"^(?:{'|'.join(names)})==\S+", text, re.MULTILINE)


def _pip(*arguments: str | Path) -> None:
    pip = ["-m", "pip", "--disable-pip-version-check", "-q"]
    run([_TOOLS / "bin/python", *pip, *arguments], HOUR_S)


def _ensure_tools() -> None:
    tools = [_PIP, *_pins("nanobind", "nanobind-backend", "scikit-build-core")]
    dependencies = _pins("nanobind-backend", "tqdm")
    stamp, pins = _TOOLS / "installed-pins.txt", "\n".join([*tools, *dependencies])
    if not (stamp.exists() and stamp.read_text() == pins):
        python_env.pip_install(_TOOLS, *tools)
        _pip("download", "--dest", _DEPENDENCIES, *dependencies)
        stamp.write_text(pins)


def _copy_with_documents(source: Path, documents: Path, destination: Path) -> None:
    """Adds `documents` to the wheel's .dist-info folder, and to its record of files."""
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        [record] = [name for name in old.namelist() if name.endswith(".dist-info/RECORD")]
        lines = old.read(record).decode().splitlines()
        for entry in old.infolist():
            if entry.filename != record:
                new.writestr(entry, old.read(entry))
        for file in sorted(file for file in documents.rglob("*") if file.is_file()):
            name, data = f"{Path(record).parent}/{file.relative_to(documents)}", file.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            new.writestr(name, data)
            lines.append(f'"{name}",sha256={digest.decode()},{len(data)}')
        new.writestr(record, "\n".join(lines) + "\n")


def pack(stage: Path, documents: Path, build: Path, out: Path) -> Path:
    _ensure_tools()
    [nanobind] = _TOOLS.glob("lib/*/site-packages/nanobind-*.dist-info")
    licences.copy(licences.files_in(nanobind), nanobind, documents / "licenses/nanobind")
    (build / "CMakeCache.txt").unlink(missing_ok=True)  # It remembers where the engine was.
    settings = {
        "build-dir": build,
        "cmake.source-dir": "bindings/python",
        "cmake.define.CMAKE_PREFIX_PATH": stage,
    }
    flags = [f"--config-settings={name}={value}" for name, value in settings.items()]
    _pip("wheel", ROOT, "--no-deps", "--no-build-isolation", "--wheel-dir", out / "bare", *flags)
    [bare] = (out / "bare").glob("*.whl")
    _copy_with_documents(bare, documents, out / bare.name)
    return out / bare.name


def install(wheel: Path, environment: Path) -> Path:
    """Into a new environment, with only what it declares. Returns the folder of its programs."""
    _ensure_tools()
    run([sys.executable, "-m", "venv", "--without-pip", environment], MINUTE_S)
    sources = ["--no-index", f"--find-links={_DEPENDENCIES.as_uri()}"]
    _pip("--python", environment / "bin/python", "install", *sources, wheel)
    return environment / "bin"
