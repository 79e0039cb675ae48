"""Targets: the hardware that code is made for, described as data."""

from kernsmith.targets.target import Target

__all__ = ["Target"]
