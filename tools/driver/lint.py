"""The formatters and linters of C++, CUDA, Rust, Python and the web page."""

from collections.abc import Callable, Sequence
from pathlib import Path

from . import architectures, build, python_env, rust, tidy
from .commands import HOUR_S, MINUTE_S, Command, DevError, run, say, status_of
from .paths import BRIDGE, BUILD, CACHE, ROOT

_TIMEOUT_S = 10 * MINUTE_S
_CPP = (".c", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_PYTHON = (".py", "")  # ./dev has no suffix.
_CRATE = ROOT / "bindings/rust"
_WEB = (".css", ".html", ".js")


def _sources(within: Sequence[Path], *suffixes: str) -> list[Path]:
    """Our files of these kinds; only those in `within`, unless it is empty."""
    folders = ("bench", "bindings", "examples", "include", "src", "tests", "tools")
    files = [ROOT / "dev", *(file for name in folders for file in (ROOT / name).rglob("*.*"))]
    return sorted(
        file
        for file in files
        if file.suffix in suffixes
        and not {"build", "target"} & set(file.relative_to(ROOT).parts)
        and any(file.is_relative_to(path) for path in within or [ROOT])
    )


def _outside(files: Sequence[Path], *folders: str) -> list[Path]:
    return [file for file in files if file.relative_to(ROOT).parts[0] not in folders]


def _passes(command: Command, files: Sequence[Path]) -> bool:
    return not files or status_of([*command, *files], _TIMEOUT_S) == 0


def _clippy_bridge() -> bool:
    """`cargo clippy` would check every dependency anew. This reuses the build's."""
    tools = rust.ensure_linters()
    flags = ["--quiet", "--release", "--locked", "--target-dir", str(CACHE / "cargo")]
    # Cargo judges by file times, so it could take another checkout's result for this one's.
    run([tools / "cargo", "clean", "--package", "warploom-bridge", *flags], HOUR_S, cwd=BRIDGE)
    compiler_flags = ["--crate-type", "rlib", "--", "-Dwarnings", "-Copt-level=0"]
    env = {"RUSTC_WORKSPACE_WRAPPER": str(tools / "clippy-driver")}
    command: Command = [tools / "cargo", "rustc", *flags, *compiler_flags]
    return status_of(command, HOUR_S, env=env, cwd=BRIDGE) == 0


def _clippy_crate() -> bool:
    """With DOCS_RS set, the crate's build.rs builds and links no engine."""
    flags = ["--quiet", "--locked", "--all-targets", "--target-dir", str(CACHE / "crate-lint")]
    command: Command = [rust.ensure_linters() / "cargo", "clippy", *flags, "--", "-Dwarnings"]
    return status_of(command, HOUR_S, env={"DOCS_RS": "1"}, cwd=_CRATE) == 0


def _clang_tidy(program: Path, sources: Sequence[Path]) -> bool:
    """Headers are checked within the sources that include them."""
    folder = BUILD / "lint"
    kernels, per_file = architectures.TESTED, ["WARPLOOM_UNITY=OFF"]
    build.configure(build.Options(folder, architectures=kernels, definitions=per_file))
    run(["cmake", "--build", folder, "--target", "build.ninja"], _TIMEOUT_S)
    units = tidy.read_units(folder / "compile_commands.json", sources)
    return tidy.check(program, units, ROOT, CACHE / "clang-tidy")


def _rustfmt() -> Command:
    return [rust.ensure_linters() / "rustfmt", "--edition", "2024"]


def _deno(tools: Path, *arguments: str) -> Command:
    return ["env", "DENO_NO_UPDATE_CHECK=1", tools / "deno", *arguments, "--no-config", "--quiet"]


def _deno_fmt(tools: Path) -> Command:
    return _deno(tools, "fmt", "--line-width=100")


def check(within: Sequence[Path]) -> None:
    """Runs every linter, even after one has failed."""
    tools = python_env.ensure()
    python = _sources(within, *_PYTHON)
    # The binding needs its generated stub, so test_library.py runs mypy on the installed wheel,
    # and on what imports it.
    typed = _outside(python, "tests", "bindings", "examples")
    typed = [file for file in typed if file != ROOT / "bench/upkeep.py"]
    rust_files = _sources(within, ".rs")
    cpp = _outside(_sources(within, ".cpp"), "bindings", "examples")  # Projects of their own.
    cpp = [file for file in cpp if not file.stem.endswith("_windows")]  # They need MinGW's headers.
    checks: dict[str, Callable[[], bool]] = {
        "clang-format": lambda: _passes(
            [tools / "clang-format", "--dry-run", "--Werror"], _sources(within, *_CPP)
        ),
        "ruff format": lambda: _passes([tools / "ruff", "format", "--diff"], python),
        "ruff check": lambda: _passes([tools / "ruff", "check"], python),
        "mypy": lambda: _passes([tools / "mypy"], typed),
        "deno fmt": lambda: _passes([*_deno_fmt(tools), "--check"], _sources(within, *_WEB)),
        "deno lint": lambda: _passes(
            _deno(tools, "lint", "--rules-include=eqeqeq"), _sources(within, ".js")
        ),
        "rustfmt": lambda: _passes([*_rustfmt(), "--check"], rust_files),
        "clippy on the bridge": lambda: (
            not any(file.is_relative_to(BRIDGE) for file in rust_files) or _clippy_bridge()
        ),
        "clippy on the crate": lambda: (
            all(file.is_relative_to(BRIDGE) for file in rust_files) or _clippy_crate()
        ),
        "clang-tidy": lambda: not cpp or _clang_tidy(tools / "clang-tidy", cpp),
    }
    failed = []
    for name, passes in checks.items():
        say(name)
        if not passes():
            failed.append(name)
    if failed:
        raise DevError(f"{', '.join(failed)} found faults. `./dev format` mends those of layout")


def reformat(within: Sequence[Path]) -> None:
    tools = python_env.ensure()
    python = _sources(within, *_PYTHON)
    results = [
        _passes([tools / "clang-format", "-i"], _sources(within, *_CPP)),
        _passes([tools / "ruff", "check", "--quiet", "--select", "I", "--fix"], python),
        _passes([tools / "ruff", "format"], python),
        _passes(_rustfmt(), _sources(within, ".rs")),
        _passes(_deno_fmt(tools), _sources(within, *_WEB)),
    ]
    if not all(results):
        raise DevError("a formatter failed; mend the syntax error that it names")
