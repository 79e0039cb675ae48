"""Prints results on standard output and all else on standard error."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

from kernsmith.ir.errors import Error
from kernsmith.tune.wording import printable, write_line


def say(text: str) -> None:
    try:
        write_line(text, sys.stdout)
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer ends quietly.
    except OSError as error:
        raise Error(f"cannot write to standard output: {error.strerror}") from None


def note(text: str) -> None:
    write_line(text, sys.stderr)


def say_json(data: Any) -> None:
    say(json.dumps(data, indent=2))


def say_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A heading that starts with `>` has its column set to the right. Nothing is cut to fit the terminal."""
    lines = [[heading.lstrip(">") for heading in headings], *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, headings, strict=True)
        say("  ".join(cell.rjust(n) if heading[0] == ">" else cell.ljust(n) for cell, n, heading in cells).rstrip())


class NoticeHandler(logging.Handler):
    """Shows the library's warnings, such as a record that was skipped."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        note(f"note: {record.getMessage()}")
