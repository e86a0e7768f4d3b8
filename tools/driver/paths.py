"""Where things are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
BRIDGE = ROOT / "src/text/bridge"

# What is slow to make and serves every checkout. cmake/bridge.cmake has the same default.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("WARPLOOM_CACHE") or _USER_CACHE / "warploom").absolute()
