"""Prints results on standard output and all else on standard error. Names from a model cannot steer the terminal."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Sequence
from typing import Any, TextIO


def printable(text: str) -> str:
    """The text with its control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _write(text: str, stream: TextIO) -> None:
    safe = "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(text: str) -> None:
    _write(text, sys.stdout)


def note(text: str) -> None:
    _write(text, sys.stderr)


def say_json(data: Any) -> None:
    print(json.dumps(data, indent=2), flush=True)


def say_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A heading that starts with `>` has its column set to the right. Nothing is cut to fit the terminal."""
    lines = [[heading.lstrip(">") for heading in headings], *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, headings, strict=True)
        say("  ".join(cell.rjust(n) if heading[0] == ">" else cell.ljust(n) for cell, n, heading in cells).rstrip())


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 1}f}"


def speedup(before: float | None, after: float | None) -> str:
    return f"{before / after:.2f}x" if before and after else "-"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class NoticeHandler(logging.Handler):
    """Shows the library's warnings, such as a record that was skipped."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        note(f"note: {record.getMessage()}")
