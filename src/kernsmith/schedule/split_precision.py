"""The rewrite of a float32 product into three that tensor cores can do, with hardly any loss of accuracy."""

from __future__ import annotations

import math
from dataclasses import replace

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Const, Expr, Op, Read, Tensor, apply, factors, holds, select
from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Var
from kernsmith.ir.stage import Stage
from kernsmith.targets.atoms import tf32, tf32_rounded

NUDGE = 2.0**-40


def split_precision(stage: Stage) -> list[Stage] | None:
    """With each operand as a high and a low part, sum high * high, high * low and low * high along one more axis."""
    operands = [f for f in factors(stage.values[0]) if isinstance(f, Read) and f.dtype is DType.FLOAT32 and f.fill == 0]
    if stage.reducer is None or stage.reducer.op is not Op.ADD or factors(stage.values[0]) != operands:
        return None
    if len(operands) != 2:
        return None
    pair = Var("pair", 3)
    stages, terms = [], []
    for side, access, which in zip(("left", "right"), operands, (pair.index // 2, pair.index % 2), strict=True):
        part, axes = Var("part", 2), [Var(f"i{n}", extent) for n, extent in enumerate(access.tensor.shape)]
        parts = Tensor(f"{stage.outputs[0].name}_{side}", (2, *access.tensor.shape), DType.FLOAT32)
        whole = Read(access.tensor, tuple(axis.index for axis in axes))
        stages.append(Stage((parts,), (part, *axes), (select(holds(Guard.of([-part.index])), whole, _low(whole)),)))
        terms.append(tf32(replace(access, tensor=parts, indices=(which, *access.indices))))
    return [*stages, replace(stage, values=(apply(Op.MUL, *terms),), reduce_axes=(*stage.reduce_axes, pair))]


def _low(value: Expr) -> Expr:
    """It has the value's sign, and is zero only with it: so all three products with an infinity agree."""
    rest = apply(Op.FMA, value, Const(NUDGE, value.dtype), apply(Op.SUB, value, tf32(value)))
    return select(apply(Op.LT, apply(Op.ABS, value), Const(math.inf, value.dtype)), tf32_rounded(rest), value)
