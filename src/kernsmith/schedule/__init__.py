"""Primitives, which are pure functions from program to program, and the `Schedule` that records their use."""

from kernsmith.schedule.schedule import Decide, Schedule

__all__ = ["Decide", "Schedule"]
