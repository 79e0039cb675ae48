"""Tuning records: what one trial measured, and its form as JSON."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.ir.trace import Trace, plain
from kernsmith.tune.point import Move, Point

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    """One trial: its times, or why it failed. It belongs to one `task_key`, `target` and `precision`."""

    task_name: str
    task_key: str
    target: str  # The target's key, which holds its limits and threads.
    precision: str = ""
    trace: Trace
    run_secs: tuple[float, ...] = ()
    failure: str | None = None
    device: str = ""
    point: Point = ()
    beaten: bool = False  # Another record won when the task's finalists were timed side by side.
    family: str = ""  # Shared by tasks whose main computation differs only in its extents.
    extents: tuple[int, ...] = ()  # Of the main computation's axes.
    parts: Mapping[str, str] = field(default_factory=dict, hash=False)  # Digests of the parts of the task's key.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def seconds(self) -> float:
        """The lower quartile of the times, since interference only ever adds to one. Infinite for a failure."""
        return sorted(self.run_secs)[len(self.run_secs) // 4] if self.run_secs else math.inf

    @property
    def standing(self) -> tuple[bool, float]:
        """Sorts a task's records best first. Times taken side by side outrank times taken minutes apart."""
        return self.beaten or self.failure is not None, self.seconds

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {"format": FORMAT, **values, "trace": self.trace.to_json(), "parts": dict(self.parts)}

    @staticmethod
    def from_json(data: Any) -> TuningRecord:
        """The record that parsed JSON describes. Anything else is refused."""
        if not isinstance(data, dict) or "format" not in data:
            raise Error("it is not a kernsmith tuning record")
        if data["format"] != FORMAT:
            raise Error(f"it has format {data['format']!r}, and this version of kernsmith reads format {FORMAT}")
        for name, is_valid in _FIELDS.items():
            if name not in data or not is_valid(data[name]):
                raise Error(f"its field {name!r} is missing or malformed")
        if (data["failure"] is None) != bool(data["run_secs"]):
            raise Error("it must have either times or a failure")
        values: dict[str, Any] = {name: data[name] for name in _FIELDS} | {
            "trace": Trace.from_json(data["trace"]),
            "run_secs": tuple(data["run_secs"]),
            "point": tuple(Move(name, plain(value), rank) for name, value, rank in data["point"]),
            "extents": tuple(data["extents"]),
        }
        return TuningRecord(**values)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_time(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_move(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 3 and _is_text(value[0]) and _is_count(value[2])


_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("id", "task_name", "task_key", "target", "precision", "device", "family"), _is_text),
    "trace": lambda value: isinstance(value, list),
    "run_secs": lambda value: isinstance(value, list) and all(map(_is_time, value)),
    "failure": lambda value: value is None or _is_text(value),
    "point": lambda value: isinstance(value, list) and all(map(_is_move, value)),
    "beaten": lambda value: isinstance(value, bool),
    "extents": lambda value: isinstance(value, list) and all(map(_is_count, value)),
    "parts": lambda value: isinstance(value, dict) and all(map(_is_text, value.values())),
}
