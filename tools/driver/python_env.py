"""The pinned Python environment of the tests and the linters."""

import importlib.util
import sys
import sysconfig
from pathlib import Path

from . import apt
from .commands import HOUR_S, MINUTE_S, Command, run, say
from .paths import CACHE, ROOT

_FOLDER = CACHE / "venv"
_STAMP = _FOLDER / "installed-pins.txt"
_REQUIREMENTS = ROOT / "tools/requirements.txt"
_CONSTRAINTS = ROOT / "tools/constraints.txt"
# These go into folders of their own, without their dependencies.
_APART = {
    # TGI's client declares a huggingface_hub too old for transformers. It uses the environment's
    # packages, and its test puts the folder on the path.
    "text-generation": ("text-generation==0.7.0",),
    # Never imported: they carry gpt-oss's chat template and its vocabulary.
    "gpt-oss": ("trl==1.20.0", "llama-index-core==0.14.26"),
}
# The CPU's baseline, with what it needs beyond the environment. Only `./dev bench` installs it.
_LLAMA_CPP = ("llama-cpp-python==0.3.38", "gguf==0.19.0", "diskcache==5.6.3")


def missing_packages() -> list[str]:
    # Debian's own scheme can point into /usr/local, where the headers are not.
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    present = {
        "python3-venv": importlib.util.find_spec("ensurepip") is not None,
        "python3-dev": (headers / "Python.h").exists(),
    }
    return [package for package, found in present.items() if not found]


def pip_install(environment: Path, *arguments: str | Path) -> None:
    """Runs the pip of `environment`, which is made first if need be."""
    python = environment / "bin/python"
    if not (python.exists() and (environment / "bin/pip").exists()):
        apt.ensure(missing_packages())
        run([sys.executable, "-m", "venv", "--clear", environment], 5 * MINUTE_S)
    run([python, "-m", "pip", "install", "--disable-pip-version-check", "-q", *arguments], HOUR_S)


def _pins() -> str:
    return _REQUIREMENTS.read_text() + _CONSTRAINTS.read_text() + str(_APART)


def is_current() -> bool:
    return (_FOLDER / "bin/python").exists() and _STAMP.exists() and _STAMP.read_text() == _pins()


def ensure() -> Path:
    """Returns the folder of its programs."""
    if not is_current():
        say(f"installing the tests' Python packages into {_FOLDER} (PyTorch takes minutes)")
        constraints = [f"-c{_CONSTRAINTS}"] if sys.version_info >= (3, 11) else []
        pip_install(_FOLDER, "-r", _REQUIREMENTS, *constraints)
        for name, pins in _APART.items():
            pip_install(_FOLDER, "--no-deps", "--upgrade", "--target", _FOLDER / name, *pins)
        _STAMP.write_text(_pins())
    return _FOLDER / "bin"


def with_llama_cpp() -> Command:
    """Starts the environment's Python with llama.cpp on its path."""
    python = ensure() / "python"
    target = _FOLDER / "llama-cpp"
    stamp = target / _STAMP.name
    if not (stamp.exists() and stamp.read_text().split() == list(_LLAMA_CPP)):
        say("compiling llama.cpp for this processor (6 minutes on two cores)")
        pip_install(_FOLDER, "--no-deps", "--upgrade", "--target", target, *_LLAMA_CPP)
        stamp.write_text("\n".join(_LLAMA_CPP))
    return ["env", f"PYTHONPATH={target}", python]
