"""Matrix products. Each is one sum over the product of two reads, which is the form that the schedules look for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from kernsmith import lang
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import Operand, Shape, broadcast_shapes, check_broadcast, element, rank_of, widened
from kernsmith.ops.elementwise import elementwise


def result_type(a: Tensor, b: Tensor, dtype: Any = None) -> DType:
    return (lang.const(0, a.dtype) * lang.const(0, b.dtype)).dtype if dtype is None else DType.of(dtype)


def times(a: Value, b: Value, dtype: DType) -> Value:
    """One term of a sum that has this type in the end. Narrow integers are widened before they can overflow."""
    return a.astype(dtype) * b.astype(dtype) if a.dtype.is_integer else a * b


def contraction(
    shape: Shape, total: Callable[..., Value], dtype: DType, name: str, bias: Operand | None = None
) -> Tensor:
    """The tensor of `total`, plus a bias that is added before a half type rounds."""
    if bias is None and not dtype.is_half:
        return lang.compute(shape, total, name, dtype)
    return finished(lang.compute(shape, lambda *at: widened(total(*at)), f"{name}.sum"), bias, dtype, name)


def finished(sums: Tensor, bias: Operand | None, dtype: DType, name: str) -> Tensor:
    check_broadcast(bias, sums.shape, f"the bias of {name}")
    if bias is not None:
        return elementwise(lambda total, shift: total + shift, sums, bias, name=name, dtype=dtype)
    return sums if sums.dtype is dtype else elementwise(lambda total: total, sums, name=name, dtype=dtype)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Operand | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: Any = None,
    name: str = "matmul",
) -> Tensor:
    """`a @ b + bias` as in NumPy, with the last two axes of either swapped first. Integers accumulate in `dtype`."""
    rank_of(a, name, 1)
    rank_of(b, name, 1)
    *rows, depth = a.shape[-2:][:: -1 if transpose_a else 1]
    other_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if depth != other_depth:
        raise Error(f"{name} cannot multiply shapes {a.shape} and {b.shape}: {depth} columns meet {other_depth} rows")
    batch, result = broadcast_shapes(a.shape[:-2], b.shape[:-2]), result_type(a, b, dtype)

    def total(*at: Value) -> Value:
        k = lang.reduce_axis(depth, "k")
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left = element(a, (*outer, k, *row) if transpose_a else (*outer, *row, k))
        right = element(b, (*outer, *column, k) if transpose_b else (*outer, k, *column))
        return lang.sum(times(left, right, result), k)

    return contraction((*batch, *rows, *columns), total, result, name, bias)


def linear(x: Tensor, weight: Tensor, bias: Operand | None = None, *, name: str = "linear") -> Tensor:
    """`x @ weight.T + bias`, where `weight` has shape (outputs, inputs)."""
    return matmul(x, weight, bias, transpose_b=True, name=name)


def einsum(equation: str, *operands: Tensor, name: str = "einsum") -> Tensor:
    """As in NumPy. More than two operands are multiplied in pairs, from the left."""
    terms, wanted = _parsed(equation, [rank_of(operand, name) for operand in operands])
    sizes: dict[str, Extent] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, extent in zip(term, operand.shape, strict=True):
            if extent != 1 and sizes.get(label, 1) not in (1, extent):
                raise Error(f"in {equation!r}, {label!r} has sizes {sizes[label]} and {extent}")
            sizes[label] = sizes.get(label, 1) if extent == 1 else extent
    factors = list(zip(operands, terms, strict=True))
    while len(factors) > 2:
        later = {label for _, term in factors[2:] for label in term}.union(wanted)
        kept = [label for label in dict.fromkeys(factors[0][1] + factors[1][1]) if label in later]
        factors[:2] = [(_summed(factors[:2], kept, sizes, f"{name}.part"), kept)]
    return _summed(factors, wanted, sizes, name)


def _summed(
    factors: Sequence[tuple[Tensor, list[str]]], kept: list[str], sizes: dict[str, Extent], name: str
) -> Tensor:
    dtype = result_type(factors[0][0], factors[-1][0])

    def total(*at: Value) -> Value:
        summed = [label for _, term in factors for label in term if label not in kept]
        over = {label: lang.reduce_axis(sizes[label], f"k{n}") for n, label in enumerate(dict.fromkeys(summed))}
        index = dict(zip(kept, at, strict=True)) | over
        first, *rest = (element(x, [index[label] for label in term]) for x, term in factors)
        return lang.sum(times(first, rest[0], dtype) if rest else first, list(over.values()))

    return contraction([sizes[label] for label in kept], total, dtype, name)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. The axes of an ellipsis are labelled from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*texts, right)):
        raise Error(f"{equation!r} is not an einsum equation for {len(ranks)} operands")

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(f"...{n}" for n in range(hidden if dots else 0, 0, -1)), *after]

    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    terms = [labels(text, count) for text, count in zip(texts, hidden, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha()))
    wanted = labels(right, max(hidden))
    known = {label for term in terms for label in term}
    if list(map(len, terms)) != list(ranks) or len(set(wanted)) < len(wanted) or not known.issuperset(wanted):
        raise Error(f"the equation {equation!r} does not fit operands of ranks {list(ranks)}")
    return terms, wanted
