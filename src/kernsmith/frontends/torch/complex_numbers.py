"""ATen's operators on complex tensors, each of which is kept as two real ones."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernsmith import ops
from kernsmith.frontends.torch import arithmetic, movement
from kernsmith.ir.size import greatest, product
from kernsmith.lang import Tensor


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor


def _parts(x: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor or a number of any kind, or those of a list of them."""
    if isinstance(x, list):
        real, imag = zip(*map(_parts, x), strict=True)
        return list(real), list(imag)
    return (x, ops.full(x.shape, 0, x.dtype)) if isinstance(x, Tensor) else (x.real, x.imag)


def _partwise(function: Callable[..., Tensor], operands: Sequence[int]) -> Callable[..., Complex]:
    """For a function that treats the parts alike. `operands` are the positions of the arguments that have parts."""

    @functools.wraps(function)
    def both(*arguments: Any, **options: Any) -> Complex:
        pairs = [_parts(each) if n in operands else (each, each) for n, each in enumerate(arguments)]
        return Complex(*(function(*part, **options) for part in zip(*pairs, strict=True)))

    return both


def _multilinear(function: Callable[..., Tensor], *operands: Any) -> Complex:
    """For a function that is linear in each operand: a sum over the ways to take one part of each complex operand."""
    choices = [enumerate(_parts(x)) if isinstance(x, Complex | complex) else [(0, x)] for x in operands]
    sums: dict[int, Tensor] = {}
    for choice in itertools.product(*choices):
        powers, parts = zip(*choice, strict=True)
        minus_ones, side = divmod(sum(powers), 2)
        term = ops.negative(function(*parts)) if minus_ones % 2 else function(*parts)
        sums[side] = ops.add(sums[side], term) if side in sums else term
    return Complex(sums[0], sums[1])


def _einsum(equation: str, operands: Sequence[Any], path: Any = None) -> Complex:
    return _multilinear(functools.partial(ops.einsum, equation), *operands)


def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, ops.negative(x.imag))


def _divide(x: Any, y: Any) -> Complex:
    if not isinstance(y, Complex | complex):
        return Complex(ops.divide(x.real, y), ops.divide(x.imag, y))
    if isinstance(y, complex):
        return _multilinear(ops.multiply, x, 1 / y)
    # Twice by the magnitude, since its square may overflow.
    magnitude = arithmetic.hypot(y.real, y.imag)
    return _divide(_multilinear(ops.multiply, x, _divide(_conjugate(y), magnitude)), magnitude)


def _polar(magnitude: Tensor, angle: Tensor) -> Complex:
    return Complex(ops.multiply(magnitude, ops.cos(angle)), ops.multiply(magnitude, ops.sin(angle)))


def _from_pairs(x: Tensor) -> Complex:
    return Complex(ops.take(x, 0, -1), ops.take(x, 1, -1))


def _as_pairs(x: Complex) -> Tensor:
    return ops.stack([x.real, x.imag], -1)


def _scaled(x: Tensor, lengths: Sequence[Any], normalization: int, inverse: bool) -> Tensor:
    """`normalization` is the power of the root of the length to divide by. An inverse has been divided by all of it."""
    power = inverse - normalization / 2
    return ops.multiply(x, float(greatest(product(lengths)) ** power)) if power else x


def _transformed(pairs: Tensor, axes: Sequence[int], inverse: bool) -> Tensor:
    return functools.reduce(lambda x, axis: ops.dft(x, axis, inverse=inverse), axes, pairs)


def _fft(x: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    pairs = _transformed(_as_pairs(x), axes, not forward)
    return _from_pairs(_scaled(pairs, [pairs.shape[axis] for axis in axes], normalization, not forward))


def _fft_of_real(x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    pairs = _transformed(ops.dft(ops.unsqueeze(x, -1), axes[-1], onesided=onesided), axes[:-1], False)
    return _from_pairs(_scaled(pairs, [x.shape[axis] for axis in axes], normalization, False))


def _fft_to_real(x: Complex, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    signal = ops.dft(_transformed(_as_pairs(x), axes[:-1], True), axes[-1], length, inverse=True, onesided=True)
    return _scaled(ops.squeeze(signal, -1), [signal.shape[axis] for axis in axes], normalization, True)


_REAL = arithmetic.OPERATORS | movement.OPERATORS
_OPERANDS = {
    **dict.fromkeys("alias clone detach lift_fresh_copy _to_copy view.default _unsafe_view squeeze".split(), (0,)),
    **dict.fromkeys("unsqueeze expand permute flip repeat slice select cat index index_select gather".split(), (0,)),
    **dict.fromkeys(("roll", "neg", "sum", "mean", "scalar_tensor"), (0,)),
    **dict.fromkeys(("add", "sub", "copy", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("full", "full_like"), (1,)),
    "constant_pad_nd": (0, 2),
    "where.self": (1, 2),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _partwise(_REAL[name], operands) for name, operands in _OPERANDS.items()},
    **dict.fromkeys(("mm", "bmm", "matmul"), functools.partial(_multilinear, ops.matmul)),
    "mul": functools.partial(_multilinear, ops.multiply),
    "div.Tensor": _divide,
    "einsum": _einsum,
    "complex": lambda real, imag, *, out: Complex(*(ops.broadcast_to(part, out.shape) for part in (real, imag))),
    "polar": _polar,
    "view_as_complex": _from_pairs,
    "view_as_real": _as_pairs,
    "abs": lambda x: arithmetic.hypot(x.real, x.imag),
    "angle": lambda x: ops.arctan2(x.imag, x.real),
    "exp": lambda x: _polar(ops.exp(x.real), x.imag),
    **dict.fromkeys(("_conj", "_conj_physical"), _conjugate),
    "_fft_c2c": _fft,
    "_fft_r2c": _fft_of_real,
    "_fft_c2r": _fft_to_real,
}
