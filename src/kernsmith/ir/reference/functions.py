"""What each element function means, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Op

Array: TypeAlias = NDArray[Any]


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.REM: np.fmod,
    Op.FLOORDIV: np.floor_divide,
    Op.MOD: np.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.POW: np.power,
    Op.FMA: lambda x, y, z: x * y + z,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.SELECT: np.where,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.ROUND: np.rint,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.ERF: _erf,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TAN: np.tan,
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.ATAN: np.arctan,
    Op.SINH: np.sinh,
    Op.COSH: np.cosh,
    Op.TANH: np.tanh,
    Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh,
    Op.ATANH: np.arctanh,
}


def ufunc_of(op: Op) -> np.ufunc:
    """The NumPy function of a plain reducer."""
    function = _FUNCTIONS[op]
    assert isinstance(function, np.ufunc)
    return function


def _cast(x: Array, source: DType, dtype: DType) -> Any:
    if source.is_float and dtype.is_integer:
        low, high = (dtype.numpy.type(limit) for limit in dtype.limits)
        inside = np.where((x > float(low)) & (x < float(high)), x, 0).astype(dtype.numpy)
        return np.where(x <= float(low), low, np.where(x >= float(high), high, inside))
    # Widening a half type keeps the digits of its float32 arithmetic, as the kernels do.
    widens = source.is_float and dtype.is_float and dtype.bits > source.bits
    return x if widens else x.astype(dtype.numpy)


def applied(node: Apply, args: Sequence[Array]) -> Any:
    """The node's function of its evaluated arguments."""
    if node.op is Op.CAST:
        return _cast(args[0], node.args[0].dtype, node.dtype)
    if node.op is Op.BITCAST:
        return args[0].astype(node.args[0].dtype.numpy).view(node.dtype.numpy)
    return _FUNCTIONS[node.op](*args)
