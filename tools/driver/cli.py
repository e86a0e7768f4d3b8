"""The command line."""

import argparse
import os
from pathlib import Path

from . import apt, build, gpu_tests, host_tests, lint, python_env, rust
from .commands import DevError, say

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_INTERRUPTED = 130


def _existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./dev",
        description="Builds, runs, tests and lints Warploom, and installs what that needs.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command = add("run", "build, then answer a prompt or chat")
    command.add_argument("prompt", nargs="?", help="without one, chat")
    command.add_argument("--model", default=DEFAULT_MODEL, help="Hub id or folder (%(default)s)")

    command = add("build", "build build/bin/warploom")
    command.add_argument("--cuda", action="store_true", help="compile GPU kernels without a GPU")
    command.add_argument(
        "--gpu-tests", type=Path, metavar="DIR", help="fill DIR for `test --gpu --prebuilt`"
    )

    command = add("test", "run every test that this machine can run")
    kind = command.add_mutually_exclusive_group()
    kind.add_argument(
        "--sanitize", action="store_true", help="the quick tests under ASan and UBSan"
    )
    kind.add_argument("--gpu", action="store_true", help="only the tests that need a GPU")
    command.add_argument(
        "--prebuilt", type=_existing_path, metavar="DIR", help="with --gpu: build nothing, use DIR"
    )
    command.add_argument(
        "files", nargs="*", type=_existing_path, metavar="FILE", help="only these Python tests"
    )

    for name, summary in ("lint", "run the linters"), ("format", "format the code"):
        add(name, summary).add_argument(
            "paths", nargs="*", type=_existing_path, metavar="PATH", help="only within these"
        )
    return parser


def _install_packages(args: argparse.Namespace) -> None:
    """All at once, so that someone without root has one command to pass on."""
    packages = [*apt.missing(apt.BUILD_PACKAGES), *rust.missing_packages()]
    if args.command == "test" and not (args.gpu or args.sanitize):
        packages += apt.missing_browser()
    if packages or args.command not in ("run", "build"):
        apt.ensure([*packages, *python_env.missing_packages()])


def _run(model: str, prompt: str | None) -> None:
    program = str(build.release("warploom") / "bin/warploom")
    os.execv(program, [program, "run", "--", model, *([] if prompt is None else [prompt])])


def _test(args: argparse.Namespace) -> int:
    if args.prebuilt and not args.gpu:
        raise DevError("--prebuilt holds only the GPU's tests; add --gpu")
    if args.files and args.gpu:
        raise DevError("--gpu chooses its own tests; drop it or the files")
    if args.gpu:
        cases = (
            gpu_tests.run_prebuilt(args.prebuilt) if args.prebuilt else gpu_tests.build_and_run()
        )
    else:
        cases = host_tests.run([str(file) for file in args.files], sanitize=args.sanitize)
    print(cases)
    return 1 if cases.failed else 0


def main() -> int:
    args = _parser().parse_args()
    try:
        if not (args.command == "test" and args.prebuilt):
            _install_packages(args)
        match args.command:
            case "run":
                _run(args.model, args.prompt)
            case "build" if args.gpu_tests:
                gpu_tests.write_folder(args.gpu_tests.resolve())
            case "build":
                build.release("warploom", kernels=args.cuda)
            case "test":
                return _test(args)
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
