"""The product of a mixture of experts, in which the data decide which matrix each row meets."""

from __future__ import annotations

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import least
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import rank_of
from kernsmith.ops.products import contraction, result_type, times

# The rows that may share one read of a matrix, tallest first.
_HEIGHTS = (64, 32, 16, 8, 1)


def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, *, name: str = "grouped_matmul") -> Tensor:
    """The rows of `x` from `ends[g - 1]` up to `ends[g]`, times `weights[g]`. Rows past the last end give zeros.

    Each group is padded to whole blocks of rows, so that a block is a matrix product of fixed size.
    """
    ranks = [rank_of(tensor, name) for tensor in (x, weights, ends)]
    if ranks != [2, 3, 1] or weights.shape[:2] != (ends.shape[0], x.shape[1]) or not ends.dtype.is_integer:
        raise Error(
            f"{name} needs rows (count, depth), weights (groups, depth, columns) and an integer end for each group, "
            f"not {x}, {weights} and {ends}"
        )
    (count, depth), (groups, _, columns), dtype = x.shape, weights.shape, result_type(x, weights)
    # There must be room for every group's padding, which should stay below the number of rows.
    height = next(height for height in _HEIGHTS if least(count - groups * (height - 1)) >= 0 or height == 1)
    blocks = (count + groups * (height - 1)) // height
    g, k = lang.reduce_axis(groups, "g"), lang.reduce_axis(depth, "k")

    def end(group: Value) -> Value:
        return ends.get((group,)).astype(DType.INT64)

    padding = lang.compute((groups,), lambda group: (end(group - 1) - end(group)) % height, f"{name}.padding")
    moves = lang.compute((groups,), lambda group: lang.sum(lang.where(g < group, padding[g], 0), g), f"{name}.moves")

    def group_of_block(block: Value) -> Value:
        return lang.sum((end(g) + moves[g] <= block * height).astype(DType.INT64), g)

    owners = lang.compute((blocks,), group_of_block, f"{name}.owners")

    def padded(block: Value, row: Value, term: Value) -> Value:
        return x[lang.clamp(block * height + row - moves[lang.clamp(owners[block], groups)], count), term]

    rows = lang.compute((blocks, height, depth), padded, f"{name}.rows")

    def total(block: Value, row: Value, column: Value) -> Value:
        return lang.sum(times(rows[block, row, k], weights[lang.clamp(owners[block], groups), k, column], dtype), k)

    products = contraction((blocks, height, columns), total, dtype, f"{name}.blocks")
    places = lang.compute(
        (count,), lambda row: row + lang.sum(lang.where(end(g) <= row, padding[g], 0), g), f"{name}.places"
    )

    def unpadded(row: Value, column: Value) -> Value:
        place = lang.clamp(places[row], blocks * height)
        return lang.where(row < end(Value.of(groups - 1)), products[place // height, place % height, column], 0)

    return lang.compute((count, columns), unpadded, name)
