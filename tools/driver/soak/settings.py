"""What every trial is given."""

from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    program: Path
    device: str
    seconds: float
    seed: int
    scratch: Path  # An empty folder.
    pool: Executor  # Of processes.

    @property
    def flags(self) -> list[str]:
        return [f"--device={self.device}"]
