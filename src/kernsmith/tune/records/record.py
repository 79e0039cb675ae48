"""Tuning records: what one trial measured, and its form as JSON."""

from __future__ import annotations

import json
import math
import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from kernsmith.ir.errors import Error
from kernsmith.ir.trace import Trace, plain
from kernsmith.tune.search.point import Move, Point

FORMAT = 1
_LARGEST = 1e30  # Products and quotients of a few such numbers are still finite.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Owner(NamedTuple):
    """What a record belongs to. Its time is compared only with those of the same owner."""

    task_key: str
    target: str
    precision: str


class Work(NamedTuple):
    """What a task has to do, and how fast its device could do that. Zero stands for a figure that is not known."""

    uses: int = 1  # In the model that was tuned.
    flops: int = 0
    traffic: int = 0  # Bytes read and written.
    peak_flops: float = 0.0  # Float32 operations in a second.
    bandwidth: float = 0.0  # Bytes in a second, for data of about the task's size.
    limit_secs: float = 0.0  # The least time that those two allow.

    def limit_share(self, seconds: float | None) -> float | None:
        return self.limit_secs / seconds if self.limit_secs and seconds else None


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    """One trial: its times, or why it failed."""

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
    work: Work = field(default_factory=Work)
    source: str = field(default="", repr=False)  # The generated code, for the report. Only leading records keep it.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def owner(self) -> Owner:
        return Owner(self.task_key, self.target, self.precision)

    @property
    def seconds(self) -> float:
        """The lower quartile of the times, since interference only ever adds to one. Infinite for a failure."""
        return sorted(self.run_secs)[len(self.run_secs) // 4] if self.run_secs else math.inf

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values |= {"trace": self.trace.to_json(), "parts": dict(self.parts), "work": self.work._asdict()}
        if not self.source:
            del values["source"]
        return {"format": FORMAT, **values}

    @staticmethod
    def from_json(data: Any) -> TuningRecord:
        """The record that parsed JSON describes. Anything else is refused."""
        if isinstance(data, list):
            raise Error("it is a JSON array, and each line must be one object")
        if not isinstance(data, dict) or "format" not in data:
            raise Error("it is not a kernsmith tuning record")
        if not _is_count(data["format"]):
            raise Error(f"its field 'format' must be a whole number, not {json.dumps(data['format']):.160}")
        if data["format"] != FORMAT:
            raise Error(f"it has format {data['format']!r}, and this version of kernsmith reads format {FORMAT}")
        data = {"work": {}, "source": ""} | data
        for name, (is_valid, form) in _FIELDS.items():
            if name not in data:
                raise Error(f"it has no field {name!r}")
            if not is_valid(data[name]):
                raise Error(f"its field {name!r} must be {form}, not {json.dumps(data[name]):.160}")
        if (data["failure"] is None) != bool(data["run_secs"]):
            raise Error("it must have either times or a failure")
        values: dict[str, Any] = {name: data[name] for name in _FIELDS} | {
            "trace": Trace.from_json(data["trace"]),
            "run_secs": tuple(data["run_secs"]),
            "point": tuple(Move(name, plain(value), rank) for name, value, rank in data["point"]),
            "extents": tuple(data["extents"]),
            "work": Work(**data["work"]),
        }
        return TuningRecord(**values)


def _is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which no file or terminal can take."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def _is_time(value: Any) -> bool:
    return _is_amount(value) and value > 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and (value == 0 or 1 / _LARGEST < value < _LARGEST)


def _is_count(value: Any) -> bool:
    return type(value) is int and _is_amount(value)


def _is_move(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 3 and _is_text(value[0]) and _is_count(value[2])


def _is_work(value: Any) -> bool:
    is_known = isinstance(value, dict) and value.keys() <= set(Work._fields)
    return is_known and all(map(_is_amount, value.values())) and value.get("uses") != 0


def _list_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


_TEXTS = "id", "task_name", "task_key", "target", "precision", "device", "family", "source"
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_TEXTS, (_is_text, "text")),
    "trace": (lambda value: isinstance(value, list), "a list of steps"),
    "run_secs": (_list_of(_is_time), "a list of numbers above 0"),
    "failure": (lambda value: value is None or _is_text(value), "text or null"),
    "point": (_list_of(_is_move), "a list of [name, value, rank]"),
    "beaten": (lambda value: isinstance(value, bool), "true or false"),
    "extents": (_list_of(_is_count), "a list of whole numbers"),
    "work": (_is_work, f"an object with finite numbers for {', '.join(Work._fields)}"),
    "parts": (lambda value: isinstance(value, dict) and all(map(_is_text, value.values())), "an object of texts"),
}
