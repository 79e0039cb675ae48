"""Fourier transforms as products with a table, so quadratic in their length. The last axis holds (real, imaginary)."""

from __future__ import annotations

import numpy as np

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import axis_of, fixed, rank_of, replaced
from kernsmith.ops.products import contraction


def dft(
    x: Tensor,
    axis: int = -2,
    length: int | None = None,
    inverse: bool = False,
    onesided: bool = False,
    *,
    name: str = "dft",
) -> Tensor:
    """The transform along `axis`, cut or padded to `length`. A last axis of size 1 holds real numbers.

    With `onesided` the spectrum is that of a real signal, and only its first half is made, or read if `inverse`.
    """
    axis = axis_of(axis, rank_of(x, name, 2))
    if not x.dtype.is_float or x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise Error(f"{name} needs floats with a last axis of size 1 or 2 after the transformed one, not {x}")
    given, mirrored = fixed(x.shape[axis], "the length of a Fourier transform"), inverse and onesided
    period = length or (2 * (given - 1) if mirrored else given)
    half = period // 2 + 1
    count, made = min(given, half if mirrored else period), half if onesided and not inverse else period

    # Rounding makes the zeros of the table exact, so that a real spectrum comes out real.
    turns = np.outer(np.arange(count), np.arange(made)) % period / period
    factors = np.exp((2j if inverse else -2j) * np.pi * turns).round(15) / (period if inverse else 1)
    if mirrored:
        factors[1 : (period + 1) // 2] *= 2
    matrices = np.array([[factors.real, factors.imag], [-factors.imag, factors.real]], x.dtype.arithmetic.numpy)
    table = lang.constant(
        matrices[: fixed(x.shape[-1], "the last axis"), : 1 if mirrored else 2].copy(), f"{name}.table"
    )

    def total(*at: Value) -> Value:
        n, part = lang.reduce_axis(count, "n"), lang.reduce_axis(x.shape[-1], "part")
        return lang.sum(x[(*replaced(at[:-1], axis, n), part)] * table[part, at[-1], n, at[axis]], [n, part])

    return contraction((*replaced(x.shape[:-1], axis, made), table.shape[1]), total, x.dtype, name)


def stft(
    x: Tensor, length: int, step: int, window: Tensor | None = None, onesided: bool = True, *, name: str = "stft"
) -> Tensor:
    """The transforms of the frames of `x` (batch, samples, 1 or 2), as (batch, frames, bins, 2)."""
    if rank_of(x, name) != 3 or step < 1 or (window is not None and window.shape != (length,)):
        raise Error(f"{name} needs a signal (batch, samples, 1 or 2), a positive step and a window of {length} values")

    def sample(item: Value, frame: Value, n: Value, part: Value) -> Value:
        value = x[item, frame * step + n, part]
        return value if window is None else value * window[n]

    frames = lang.compute((x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]), sample, f"{name}.frames")
    return dft(frames, onesided=onesided, name=name)
