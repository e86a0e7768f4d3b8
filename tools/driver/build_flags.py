"""The flags that `build`, `package` and `install` share."""

import argparse
import re
from pathlib import Path

from . import architectures, build, targets
from .commands import DevError, parallel_jobs, say
from .paths import BUILD

_SANITIZER_PRESETS = {"address": "sanitize", "thread": "sanitize-threads"}
# find_package(NAME) looks in NAME_ROOT first.
_PACKAGES = ("Boost", "GTest", "NCCL")


def _architectures(text: str) -> frozenset[int]:
    try:
        return architectures.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _jobs(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return int(text)


def _definition(text: str) -> str:
    if not re.match(r"[^=\s]+=", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    return text


def absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _folder(text: str) -> Path:
    if not absolute(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return absolute(text)


def add(command: argparse.ArgumentParser, *, default_arch: str, sanitizers: bool = False) -> None:
    group = command.add_argument_group("how to build")
    flag = group.add_argument
    command.set_defaults(default_arch=default_arch, sanitize=None)
    arch = group.add_mutually_exclusive_group()
    arch.add_argument(
        "--arch", type=_architectures, help=f"{architectures.FORMS} (default {default_arch})"
    )
    arch.add_argument(
        "--cuda",
        dest="arch",
        action="store_const",
        const=architectures.TESTED,
        help="turing, ampere, ada and hopper",
    )
    flag("--target", choices=list(targets.BY_NAME), default="native", help="default %(default)s")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument("--build-type", choices=["Release", "RelWithDebInfo", "Debug", "MinSizeRel"])
    if sanitizers:
        kind.add_argument(
            "--sanitize",
            nargs="?",
            const="address",
            choices=list(_SANITIZER_PRESETS),
            help="ASan with UBSan (the default), or TSan",
        )
    flag("-j", "--jobs", type=_jobs, default=parallel_jobs(), help="default %(default)s")
    flag("-G", "--generator", choices=["Ninja", "Unix Makefiles"])
    flag("--build-dir", type=absolute, metavar="DIR", help="default build/, or build/TARGET")
    flag("--clean", action="store_true", help="delete the build folder first")
    flag("--fast", action="store_true", help="fewer kernel variants, which run slower")
    flag("--nvtx", action="store_true", help="mark the GPU's steps for Nsight Systems")
    flag(
        "-D",
        dest="definitions",
        type=_definition,
        action="append",
        metavar="NAME=VALUE",
        help="passed to CMake, last and in order",
    )
    for name in ("CUDA", "NVTX", *_PACKAGES):
        flag(f"--{name.lower()}-root", type=_folder, metavar="DIR", help=f"where {name} is")
    flag("--dry-run", action="store_true", help="print the commands and change nothing")


def configuring(args: argparse.Namespace) -> bool:
    """Whether any flag says how to configure the folder."""
    roots = [value for name, value in vars(args).items() if name.endswith("_root")]
    flags = [args.build_type, args.generator, args.clean, args.fast, args.nvtx, args.definitions]
    return args.arch is not None or any([*flags, *roots])


def read(args: argparse.Namespace) -> build.Options:
    preset = _SANITIZER_PRESETS.get(args.sanitize, "release")
    definitions = [f"CMAKE_BUILD_TYPE={args.build_type}"] if args.build_type else []
    for name in _PACKAGES:
        if root := getattr(args, f"{name.lower()}_root"):
            definitions.append(f"{name}_ROOT={root}")
    if args.nccl_root:
        say("--nccl-root has no effect: the program opens NCCL as it runs, so set LD_LIBRARY_PATH")
    target = targets.BY_NAME[args.target]
    if args.sanitize and target.triple:
        raise DevError(f"--sanitize builds only for this machine; drop --target {target.name}")
    options = build.Options(
        folder=args.build_dir or (BUILD / preset if args.sanitize else target.folder),
        preset=preset,
        target=target,
        architectures=architectures.parse(args.default_arch) if args.arch is None else args.arch,
        generator=args.generator or "Ninja",
        fast=args.fast,
        nvtx=args.nvtx,
        cuda_root=args.cuda_root,
        nvtx_root=args.nvtx_root,
        definitions=[*definitions, *(args.definitions or [])],
        jobs=args.jobs,
        clean=args.clean,
        dry_run=args.dry_run,
    )
    if args.nvtx:
        need_kernels(options, "--nvtx")
    if args.cuda_root and not (args.cuda_root / "bin/nvcc").exists():
        raise DevError(f"--cuda-root {args.cuda_root} lacks bin/nvcc")
    return options


def need_kernels(options: build.Options, flag: str) -> None:
    if not options.kernels:
        raise DevError(f"{flag} needs the GPU's kernels; add --arch hopper")
