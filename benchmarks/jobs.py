"""What a side is asked to prepare, and what it gives back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Job:
    case: dict[str, Any]
    folder: str
    onnx: str
    dims: dict[str, int]
    target: str
    threads: int
    seconds: float  # Of kernsmith's tuning.
    trials: int  # Of MetaSchedule's, for each task.
    tvm_work_dir: str | None = None  # Keeps MetaSchedule's records. A case that has some there is not tuned again.

    @property
    def on_cuda(self) -> bool:
        return self.target.split()[0] == "cuda"

    def inputs(self) -> dict[str, np.ndarray]:
        return dict(np.load(Path(self.folder) / "inputs.npz"))


@dataclass(frozen=True)
class Prepared:
    """Ways to make the call that a user makes, each giving the first output. The fastest way is the one timed."""

    calls: list[Callable[[], Any]]
    version: str
    tuning_seconds: float = 0
    trials: int = 0
    one_round: Callable[[float], float] | None = None  # For a side that times its own calls, for so many seconds.


def in_turn(functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    turns = itertools.cycle(functions)
    return functions[0] if len(functions) == 1 else lambda *inputs: next(turns)(*inputs)
