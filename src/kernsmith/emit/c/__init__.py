"""Prints kernels in the C family: one printer, and a table for each language."""

from kernsmith.emit.c.function import c_module

__all__ = ["c_module"]
