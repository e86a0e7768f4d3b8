"""The command line."""

import argparse
import dataclasses
import os
from pathlib import Path

from . import (
    apt,
    architectures,
    build,
    build_flags,
    doctor,
    fuzz,
    gpu_tests,
    host_tests,
    lint,
    packages,
    platform_tests,
    python_env,
    rust,
    targets,
)
from .bench import command as bench
from .build_flags import absolute
from .commands import DevError, say
from .paths import ROOT
from .soak import command as soak

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_INTERRUPTED = 130
_INSTALL_NOTHING = ("prebuilt", "dry_run", "list", "draw")
_COMPONENTS = {
    "program": "warploom",
    "library": "warploom_shared",
    "kernels": "warploom_cuda",
    "tests": "warploom_tests",
}


def _existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./dev",
        description="Builds, runs, tests and packages Warploom, and installs what that needs.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command = add("run", "build, then answer a prompt or chat")
    command.add_argument("prompt", nargs="?", help="without one, chat")
    command.add_argument("--model", default=DEFAULT_MODEL, help="Hub id or folder (%(default)s)")

    command = add("build", "build build/bin/warploom and the library")
    what = command.add_mutually_exclusive_group()
    what.add_argument(
        "--only", action="append", choices=list(_COMPONENTS), help="this component; may be repeated"
    )
    what.add_argument(
        "--gpu-tests", type=absolute, metavar="DIR", help="fill DIR for `test --gpu --prebuilt`"
    )
    command.add_argument("--benchmarks", action="store_true", help="also the kernel benchmarks")
    build_flags.add(command, default_arch="native", sanitizers=True)

    package = add("package", "build, pack, then unpack elsewhere and run")
    package.add_argument("kinds", nargs="+", choices=[*packages.KINDS, "all"])
    package.add_argument(
        "--dist-dir", type=absolute, default=ROOT / "dist", metavar="DIR", help="default dist/"
    )
    package.add_argument(
        "--matrix", action="store_true", help="a bundle for each family of GPUs, and one for all"
    )
    install = add("install", "build, then install the program and the SDK")
    install.add_argument("--prefix", type=absolute, required=True, metavar="DIR")
    for command, default_arch in (package, "all"), (install, "native"):
        command.add_argument(
            "--as-configured", action="store_true", help="keep the build folder's options"
        )
        build_flags.add(command, default_arch=default_arch)

    add("doctor", "say what is found, what is missing, and how to mend it")

    command = add("test", "run every test that this machine can run")
    kind = command.add_mutually_exclusive_group()
    kind.add_argument(
        "--sanitize", action="store_true", help="the quick tests under ASan and UBSan"
    )
    kind.add_argument(
        "--sanitize-threads", action="store_true", help="the engine and the server under TSan"
    )
    kind.add_argument("--gpu", action="store_true", help="only the tests that need a GPU")
    kind.add_argument("--cuda", action="store_true", help="compile GPU kernels without a GPU")
    kind.add_argument(
        "--platforms", action="store_true", help="Windows, Arm64 and an old x86, under emulation"
    )
    command.add_argument(
        "--prebuilt", type=_existing_path, metavar="DIR", help="with --gpu: build nothing, use DIR"
    )
    command.add_argument(
        "--gpus", type=int, choices=(2, 4, 8), help="with --gpu: check and time so many together"
    )
    command.add_argument(
        "files", nargs="*", type=_existing_path, metavar="FILE", help="only these Python tests"
    )

    bench.add_flags(add("bench", "measure the figures of docs/performance.md, and draw them"))
    soak.add_flags(add("soak", "stress the program, and check every reply"))
    fuzz.add_flags(add("fuzz", "feed the parsers random input, under ASan and UBSan"))

    for name, summary in ("lint", "run the linters"), ("format", "format the code"):
        add(name, summary).add_argument(
            "paths", nargs="*", type=_existing_path, metavar="PATH", help="only within these"
        )
    return parser


def _install_packages(args: argparse.Namespace) -> None:
    """All at once, so that someone without root has one command to pass on."""
    platforms = getattr(args, "platforms", False)
    chosen = targets.ALL if platforms else [targets.BY_NAME[getattr(args, "target", "native")]]
    runs = args.command in ("package", "test")
    wanted = apt.missing(apt.BUILD_PACKAGES)
    for target in chosen:
        wanted += rust.missing_packages(target.triple)
        wanted += apt.missing([*target.compilers, *(target.emulator if runs else ())])
    if args.command == "test" and not (args.gpu or args.sanitize or platforms):
        wanted += [*apt.missing(apt.TEST_PACKAGES), *apt.missing_browser()]
    if wanted or args.command not in ("run", "build", "install"):
        apt.ensure([*wanted, *python_env.missing_packages()])


def _run(model: str, prompt: str | None) -> None:
    program = str(build.release("warploom") / "bin/warploom")
    os.execv(program, [program, "run", "--", model, *([] if prompt is None else [prompt])])


def _build(args: argparse.Namespace, options: build.Options) -> None:
    if args.gpu_tests:
        wanted = options.architectures | architectures.TESTED
        gpu_tests.write_folder(dataclasses.replace(options, architectures=wanted), args.gpu_tests)
        return
    components = [_COMPONENTS[name] for name in args.only or ["program", "library"]]
    if "kernels" in (args.only or []):
        build_flags.need_kernels(options, "--only kernels")
    if args.benchmarks:
        build_flags.need_kernels(options, "--benchmarks")
        components.append("kernel_bench")
    build.make(options, *components)


def _prepare_to_ship(
    args: argparse.Namespace, options: build.Options, flag: str, destination: Path
) -> build.Options:
    if destination.resolve().is_relative_to(options.folder.resolve()):
        raise DevError(f"--clean deletes {options.folder}; give {flag} a folder outside it")
    if not args.as_configured:
        return options
    if build_flags.configuring(args):
        raise DevError("--as-configured keeps the folder's options; drop it or the other flags")
    if not build.cmake_cache(options.folder):
        raise DevError(f"{options.folder} is not configured; drop --as-configured")
    return dataclasses.replace(options, target=build.configured_target(options.folder))


def _install(args: argparse.Namespace, options: build.Options) -> None:
    options = _prepare_to_ship(args, options, "--prefix", args.prefix)
    if not args.as_configured:
        build.configure(options)
    packages.install(options, args.prefix)


def _package(args: argparse.Namespace, options: build.Options) -> None:
    options = _prepare_to_ship(args, options, "--dist-dir", args.dist_dir)
    kinds = packages.KINDS if "all" in args.kinds else args.kinds
    if set(kinds) != {"bundle"} and (args.matrix or options.target.triple):
        flag = "--matrix" if args.matrix else f"--target {options.target.name}"
        raise DevError(f"{flag} makes only bundles; run `./dev package bundle {flag}`")
    if args.matrix:
        if args.arch is not None or args.as_configured:
            raise DevError("--matrix chooses the architectures; drop --arch or --as-configured")
        packages.make_matrix(options, args.dist_dir)
        return
    if not args.as_configured:
        build.configure(options)
    packages.make(options, kinds, args.dist_dir)


def _test(args: argparse.Namespace) -> int:
    if args.prebuilt and not args.gpu:
        raise DevError("--prebuilt holds only the GPU's tests; add --gpu")
    if args.gpus and not args.gpu:
        raise DevError("--gpus chooses among the GPU's tests; add --gpu")
    if args.files and args.gpu:
        raise DevError("--gpu chooses its own tests; drop it or the files")
    files = [str(file) for file in args.files]
    if args.prebuilt:
        cases = gpu_tests.run_prebuilt(args.prebuilt, args.gpus)
    elif args.gpu:
        cases = gpu_tests.build_and_run(args.gpus)
    elif args.platforms:
        cases = platform_tests.run(files)
    else:
        preset = "sanitize" if args.sanitize else "release"
        preset = "sanitize-threads" if args.sanitize_threads else preset
        cases = host_tests.run(files, preset, kernels=args.cuda)
    print(cases)
    return 1 if cases.failed else 0


def main() -> int:
    args = _parser().parse_args()
    try:
        if args.command == "doctor":
            return doctor.report()
        if not any(getattr(args, flag, None) for flag in _INSTALL_NOTHING):
            _install_packages(args)
        match args.command:
            case "run":
                _run(args.model, args.prompt)
            case "build":
                _build(args, build_flags.read(args))
            case "package":
                _package(args, build_flags.read(args))
            case "install":
                _install(args, build_flags.read(args))
            case "test":
                return _test(args)
            case "bench":
                bench.main(args)
            case "soak":
                soak.main(args)
            case "fuzz":
                fuzz.main(args)
            case "lint":
                lint.check(args.paths)
            case "format":
                lint.reformat(args.paths)
    except (DevError, OSError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
