"""Reductions. Each becomes a stage of its own, over the axes that it uses, and its value is a read of that stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Const, Expr, Op, Operand, Read, reads, substituted
from kernsmith.ir.index import Var
from kernsmith.ir.stage import Reducer, Stage
from kernsmith.lang.tensor import Axis, ReduceAxis, Role, Tensor, annotate
from kernsmith.lang.value import Scalar, Value, claims_of

Axes: TypeAlias = ReduceAxis | Sequence[ReduceAxis]

UNNAMED = "<reduction>"  # Until the tensor that uses it lends it a name.


def scans_of(values: Sequence[Expr]) -> frozenset[Var]:
    """The axes of the unfinished scans on which the values depend."""
    direct = frozenset(var for value in values for var in value.variables if is_scanned(var))
    return direct.union(*(access.tensor.scans for access in reads(*values) if isinstance(access.tensor, Tensor)))


def is_scanned(var: Var) -> bool:
    return isinstance(var, Axis) and var.role is Role.SCANNED


def _axes_of(axis: Axes) -> list[Axis]:
    listed = list(axis) if isinstance(axis, Sequence) else [axis]
    for item in listed:
        if not isinstance(item, ReduceAxis):
            raise Error(f"axis= takes one ks.reduce_axis or a list of them, not {item!r}")
    axes = [item.axis for item in listed]
    if len(set(axes)) < len(axes):
        raise Error(f"axis= lists an axis twice: {', '.join(axis.name for axis in axes)}")
    return axes


def _reduced(values: Sequence[Value], rule: Reducer, axis: Axes) -> list[Value]:
    if not (over := _axes_of(axis)):
        return list(values)
    terms = [value.as_expr(value.dtype.arithmetic) for value in values]
    used = {var for term in terms for var in term.variables if isinstance(var, Axis) and not is_scanned(var)}
    kept = sorted(used.difference(over), key=lambda axis: (axis.role.value, axis.order))
    # No two stages share a variable, though the user may use one axis in many reductions.
    own: dict[Var, Var] = {axis: Var(axis.name, axis.extent) for axis in (*kept, *over)}
    outputs = tuple(Tensor(UNNAMED, tuple(axis.extent for axis in kept), term.dtype) for term in terms)
    body = tuple(substituted(term, {old: new.index for old, new in own.items()}) for term in terms)
    stage = Stage(outputs, tuple(own[axis] for axis in kept), body, tuple(own[axis] for axis in over), rule)
    for output in outputs:
        annotate(output, node=stage, scans=scans_of(body))
    claims = [] if 0 in (axis.extent for axis in over) else claims_of(values)
    place = tuple(axis.index for axis in kept)
    return [Value(Read(output, place), claims, value.dtype) for output, value in zip(outputs, values, strict=True)]


def _folded(op: Op, value: Value, axis: Axes) -> Value:
    return _reduced([value], Reducer.of(op, value.dtype.arithmetic), axis)[0]


def _counted(term: Scalar) -> Value:
    value = Value.of(term)
    return value.astype(DType.INT64) if value.dtype is DType.BOOL else value


def sum(term: Scalar, axis: Axes) -> Value:
    """The sum over the axes. Half types accumulate in float32, and conditions are counted in int64."""
    return _folded(Op.ADD, _counted(term), axis)


def prod(term: Scalar, axis: Axes) -> Value:
    return _folded(Op.MUL, _counted(term), axis)


def max(term: Scalar, axis: Axes) -> Value:
    """The greatest value over the axes; NaN if any is. Of conditions, whether any holds."""
    value = Value.of(term)
    return _folded(Op.OR if value.dtype is DType.BOOL else Op.MAX, value, axis)


def min(term: Scalar, axis: Axes) -> Value:
    """The least value over the axes; NaN if any is. Of conditions, whether all hold."""
    value = Value.of(term)
    return _folded(Op.AND if value.dtype is DType.BOOL else Op.MIN, value, axis)


def _listed(values: Any) -> list[Value]:
    return [Value.of(value) for value in (values if isinstance(values, tuple | list) else (values,))]


def reducer(combine: Callable[[Any, Any], Any], identity: Any) -> Callable[..., Any]:
    """A reduction of one's own, called as `sum` is.

    `combine(a, b)` must be associative and commutative, and `identity` must change nothing when combined. To reduce
    several values at once, `a`, `b`, the result and the identity are tuples. `identity` may be a function of the types.
    """

    def reduce(terms: Any, axis: Axes) -> Any:
        values, several = _listed(terms), isinstance(terms, tuple | list)
        dtypes = [value.dtype.arithmetic for value in values]
        holes = tuple(Value(Operand(position, dtype)) for position, dtype in enumerate(dtypes * 2))
        results = _listed(combine(holes[: len(values)], holes[len(values) :]) if several else combine(*holes))
        starts = _listed(identity(*dtypes) if callable(identity) else identity)
        if not len(values) == len(results) == len(starts):
            raise Error(
                f"the reducer got {len(values)} values, but its rule gives {len(results)} "
                f"and its identity has {len(starts)}: all three must agree"
            )
        rule = tuple(result.as_expr(dtype) for result, dtype in zip(results, dtypes, strict=True))
        if reads(*rule) or any(result.variables for result in rule):
            raise Error("a reducer's rule may use only its two arguments and numbers: pass the rest as further values")
        identities = []
        for start, dtype in zip(starts, dtypes, strict=True):
            if not isinstance(number := start.as_expr(dtype), Const):
                raise Error(f"a reducer's identity must be a number that fits in {dtype}, not {start}")
            identities.append(number)
        reduced = _reduced(values, Reducer(rule, tuple(identities)), axis)
        return tuple(reduced) if several else reduced[0]

    return reduce
