"""The one lowering, from a program to kernels for any target."""

from kernsmith.lower.kernels import Lowered, lower

__all__ = ["Lowered", "lower"]
