"""Refuses numbers that make no sense as limits or settings. None always means "not set"."""

from __future__ import annotations

import math
from numbers import Integral, Real

from kernsmith.ir.errors import Error


def check_count(name: str, value: object, least: int = 0) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise Error(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_seconds(name: str, value: object, positive: bool = False) -> None:
    if value is None:
        return
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (positive and value == 0):
        raise Error(f"{name} must be a finite number, {'above 0' if positive else '0 or more'}, not {value!r}")
