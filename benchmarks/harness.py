"""Runs one case on every side: checks each answer, and then times the sides in alternating rounds."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.sides import OURS
from benchmarks.worker import settle


@dataclass
class Result:
    """One side on one case. It has rounds only if its answer was right."""

    rounds: list[float] = field(default_factory=list)
    seconds: float | None = None
    relative_error: float | None = None
    tuning_seconds: float = 0
    trials: int = 0
    setup_seconds: float = 0
    version: str = ""
    error: str | None = None


class Side:
    """A worker process, kept from case to case because imports are slow, and replaced if it dies."""

    def __init__(self, name: str, python: str, log: Path) -> None:
        self.name, self._python, self._log = name, python, log
        self._process: subprocess.Popen[str] | None = None

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._process is None:
            with self._log.open("w") as log:
                self._process = subprocess.Popen(
                    [self._python, "-m", "benchmarks.worker", self.name],
                    cwd=Path(__file__).parents[1],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self.close()
        return {"error": f"the process ended with status {status}: {self._log.read_text()[-500:].strip()}"}

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def measure(case: Case, sides: list[Side], settings: dict[str, Any], rounds: int, seconds: float) -> dict[str, Result]:
    """`settings` holds the fields of a `Job` that do not come from the case. A round lasts about `seconds`."""
    reference = case.reference()
    results = {}
    with tempfile.TemporaryDirectory() as name:
        job = case.write(Path(name), reference.shape) | settings
        for side in sides:
            result = results[side.name] = Result(**side.ask({"job": job}))
            if result.error is None:
                result.relative_error = relative_error(np.load(Path(name) / f"{side.name}.npy"), reference)
                tolerance = case.tolerance if side.name in OURS else case.peer_tolerance
                if not result.relative_error <= tolerance:
                    result.error = f"wrong answer: relative error {result.relative_error:.2g}"
    settle()  # Checking an answer starts NumPy's own threads, which would spin through the first side's round.
    for number in range(rounds):
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            if (result := results[side.name]).error is None:
                reply = side.ask({"round": seconds})
                result.error = reply.get("error")
                result.rounds += [] if result.error else [reply["seconds"]]
    for result in results.values():
        result.seconds = None if result.error else statistics.median(result.rounds)
    return results


def relative_error(answer: np.ndarray, reference: np.ndarray) -> float:
    if answer.shape != reference.shape:
        return float("inf")
    exact = reference.astype(np.float64)
    return float(np.linalg.norm(answer - exact) / (np.linalg.norm(exact) or 1))
