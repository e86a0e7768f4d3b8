"""Installs and packages a configured build folder."""

import dataclasses
import hashlib
import json
import platform
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from . import architectures, build, crate, emulators, licences, tiny_model, wheel
from .commands import MINUTE_S, Command, DevError, capture, output_of, say
from .paths import ROOT
from .targets import WINDOWS, Target

KINDS = ("bundle", "sdk", "wheel", "crate")
_TARGETS = {"program": "warploom", "sdk": "warploom_shared"}
_PROMPT = "Hello"
_TIMEOUT_S = 5 * MINUTE_S


def _is_on(cache: dict[str, str], option: str) -> bool:
    return cache[f"WARPLOOM_{option}"].upper() in ("ON", "1", "TRUE", "YES", "Y")


def _manifest(folder: Path) -> str:
    """From CMake's cache, which knows what -D has changed."""
    cache = build.cmake_cache(folder)
    target = build.configured_target(folder)
    kernels = build.configured_architectures(folder) if _is_on(cache, "CUDA") else frozenset()
    changes = capture(["git", "status", "--porcelain", "--untracked-files=no"]).stdout
    features = [name for name in ("CUDA", "FAST", "NVTX") if kernels and _is_on(cache, name)]
    manifest = {
        "version": cache["CMAKE_PROJECT_VERSION"],
        "commit": capture(["git", "rev-parse", "HEAD"]).stdout.strip() or None,
        "uncommitted_changes": bool(changes),
        "platform": target.platform,
        "glibc": None if target == WINDOWS else platform.libc_ver()[1],
        "build_type": cache["CMAKE_BUILD_TYPE"],
        "architectures": architectures.names(kernels),
        "features": [name.lower() for name in features],
    }
    return json.dumps(manifest, indent=2) + "\n"


def _write_documents(folder: Path, destination: Path) -> None:
    cache = build.cmake_cache(folder)
    parts = {"nvidia_cuda_runtime": "CUDA", "nvidia_nvtx": "NVTX"}
    roots = {
        name: Path(cache[f"WARPLOOM_{option}_ROOT"] or "/usr/local/cuda")
        for name, option in parts.items()
        if _is_on(cache, "CUDA") and _is_on(cache, option)
    }
    licences.collect(build.configured_target(folder), destination / "licenses", roots)
    shutil.copy(ROOT / "LICENSE", destination)
    (destination / "manifest.json").write_text(_manifest(folder))


def _install(folder: Path, component: str, prefix: Path) -> None:
    debug = build.cmake_cache(folder)["CMAKE_BUILD_TYPE"] in ("Debug", "RelWithDebInfo")
    flags = [f"--component={component}", f"--prefix={prefix}", *([] if debug else ["--strip"])]
    output_of(["cmake", "--install", folder, *flags], _TIMEOUT_S)


def install(options: build.Options, prefix: Path) -> None:
    build.compile_targets(options, list(_TARGETS.values()))
    if not options.dry_run:
        for component in _TARGETS:
            _install(options.folder, component, prefix)
        licences.copy([ROOT / "LICENSE"], ROOT, prefix / "share/doc/warploom")
        (prefix / "share/doc/warploom/manifest.json").write_text(_manifest(options.folder))
    say(f"{'would install' if options.dry_run else 'installed'} into {prefix}")


def _components(kind: str, target: Target) -> list[str]:
    """Windows has one package, for users and developers alike."""
    if target == WINDOWS:
        return list(_TARGETS)
    return {"bundle": ["program"], "sdk": ["sdk"]}.get(kind, list(_TARGETS))


def _pack_archive(kind: str, folder: Path, documents: Path, out: Path, variant: str) -> Path:
    target = build.configured_target(folder)
    version = build.cmake_cache(folder)["CMAKE_PROJECT_VERSION"]
    product = "warploom-sdk" if kind == "sdk" else "warploom"
    root = out / "-".join(filter(None, [product, version, target.platform, variant]))
    for component in _components(kind, target):
        _install(folder, component, root)
    shutil.copytree(documents, root / "share/doc/warploom")
    if target == WINDOWS:
        return Path(shutil.make_archive(str(root), "zip", out, root.name))
    archive = out / f"{root.name}.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(root, root.name)
    return archive


def _pack(kind: str, folder: Path, stage: Path, out: Path, variant: str) -> Path:
    documents = stage / "share/doc/warploom"
    if kind == "crate":
        return crate.pack(out / "work", out)
    if kind == "wheel":
        own = shutil.copytree(documents, out / "documents")
        return wheel.pack(stage, own, folder / "wheel", out)
    return _pack_archive(kind, folder, documents, out, variant)


def unpack(archive: Path, into: Path) -> Path:
    """A bundle or an SDK. Returns its one folder."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as files:
            files.extractall(into)
    else:
        output_of(["tar", "-xf", archive, "-C", into])
    return into / archive.stem.removesuffix(".tar")


def _trial(kind: str, target: Target, package: Path, stage: Path, work: Path) -> Command:
    """Unpacks it into `work`. Returns a command that takes a model and a prompt."""
    if kind == "crate":
        return [crate.build_example(package, stage, work)]
    if kind == "wheel":
        return [wheel.install(package, work) / "python", ROOT / "examples/python/generate.py"]
    root = unpack(package, work)
    if kind == "bundle":
        program: Command = [*emulators.launcher(target), root / target.program]
        return [*program, "run", "--temperature=0", "--max-tokens=16"]
    example = work / "example"
    output_of(["cmake", "-GNinja", ROOT / "examples/c", "-B", example, f"-Dwarploom_ROOT={root}"])
    output_of(["cmake", "--build", example], _TIMEOUT_S)
    return [example / "generate"]


def _try_elsewhere(kind: str, target: Target, package: Path, stage: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="warploom-") as scratch:
        (work := Path(scratch, kind)).mkdir()
        model = tiny_model.write(Path(scratch, "model"))
        command = [*_trial(kind, target, package, stage, work), model, _PROMPT]
        reply = output_of(command, _TIMEOUT_S, cwd=work).partition("\n")[0]
    if not (len(reply) == 16 and reply.isalpha()):
        raise DevError(f"{package.name} should answer with 16 letters, but said {reply!r}")


def _write_checksums(dist: Path) -> None:
    """Keeps the lines about other people's files."""
    sums = dist / "SHA256SUMS"
    old = sums.read_bytes().splitlines() if sums.exists() else []
    lines = [line for line in old if not re.match(rb"\w+ [ *]warploom-", line)]
    files = sorted(file for file in dist.glob("warploom-*") if file.is_file())
    for file in files:
        lines.append(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}".encode())
    sums.write_bytes(b"\n".join(lines) + b"\n")


def make(options: build.Options, kinds: Sequence[str], dist: Path, variant: str = "") -> None:
    """A package reaches `dist` only after it has answered a prompt. `variant` ends its name."""
    target = options.target
    components = sorted({name for kind in kinds for name in _components(kind, target)})
    build.compile_targets(options, [_TARGETS[component] for component in components])
    if options.dry_run:
        say(f"would pack, try and move into {dist}: {', '.join(kinds)} {variant}".rstrip())
        return
    dist.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="packing-", dir=options.folder) as scratch:
        stage = Path(scratch, "stage")
        for component in components:
            _install(options.folder, component, stage)
        _write_documents(options.folder, stage / "share/doc/warploom")
        for kind in dict.fromkeys(kinds):
            (out := Path(scratch, kind)).mkdir()
            package = _pack(kind, options.folder, stage, out, variant)
            _try_elsewhere(kind, target, package, stage)
            shutil.copyfile(package, dist / package.name)
            (dist / f"{package.name}.manifest.json").write_text(_manifest(options.folder))
            _write_checksums(dist)
            say(f"{dist / package.name}: {package.stat().st_size / 1e6:.1f} MB, and it answers")


def make_matrix(options: build.Options, dist: Path) -> None:
    """A bundle for each family of GPUs, and one for all. Only the kernels are compiled anew."""
    for variant, capabilities in architectures.BUNDLES.items():
        options = dataclasses.replace(options, architectures=capabilities)
        build.configure(options)
        make(options, ["bundle"], dist, variant)
        options = dataclasses.replace(options, clean=False)
