"""The formatters and linters of C++, CUDA, Rust, Python and the web page."""

from collections.abc import Callable, Sequence
from pathlib import Path

from . import build, python_env, rust, tidy
from .commands import HOUR_S, MINUTE_S, Command, DevError, run, say, status_of
from .paths import BRIDGE, BUILD, CACHE, ROOT

_TIMEOUT_S = 10 * MINUTE_S
_CPP = (".cpp", ".h", ".cu", ".cuh")
_PYTHON = (".py", "")  # ./dev has no suffix.
_WEB = (".css", ".html", ".js")


def _sources(within: Sequence[Path], *suffixes: str) -> list[Path]:
    """Our files of these kinds; only those in `within`, unless it is empty."""
    folders = ("bench", "src", "tests", "tools")
    files = [ROOT / "dev", *(file for name in folders for file in (ROOT / name).rglob("*.*"))]
    return sorted(
        file
        for file in files
        if file.suffix in suffixes
        and not file.is_relative_to(BRIDGE / "target")
        and any(file.is_relative_to(path) for path in within or [ROOT])
    )


def _passes(command: Command, files: Sequence[Path]) -> bool:
    return not files or status_of([*command, *files], _TIMEOUT_S) == 0


def _clippy() -> bool:
    """`cargo clippy` would check every dependency anew. This reuses the build's."""
    tools = rust.ensure_linters()
    flags = ["--quiet", "--release", "--locked", "--target-dir", str(CACHE / "cargo")]
    # Cargo judges by file times, so it could take another checkout's result for this one's.
    run([tools / "cargo", "clean", "--package", "warploom-bridge", *flags], HOUR_S, cwd=BRIDGE)
    compiler_flags = ["--crate-type", "rlib", "--", "-Dwarnings", "-Copt-level=0"]
    env = {"RUSTC_WORKSPACE_WRAPPER": str(tools / "clippy-driver")}
    command: Command = [tools / "cargo", "rustc", *flags, *compiler_flags]
    return status_of(command, HOUR_S, env=env, cwd=BRIDGE) == 0


def _clang_tidy(program: Path, sources: Sequence[Path]) -> bool:
    """Headers are checked within the sources that include them."""
    folder = BUILD / "lint"
    build.configure("release", folder, kernels=True)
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
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    rust_files = _sources(within, ".rs")
    cpp = _sources(within, ".cpp")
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
        "clippy": lambda: not rust_files or _clippy(),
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
