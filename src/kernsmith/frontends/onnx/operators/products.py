"""Matrix products."""

from __future__ import annotations

from kernsmith import ops
from kernsmith.frontends.onnx.registry import operator
from kernsmith.lang import Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    swapped = {"transpose_a": bool(transA), "transpose_b": bool(transB)}
    if alpha == 1 and (c is None or beta in (0, 1)):
        return ops.matmul(a, b, c if beta else None, **swapped, name="gemm")
    product = ops.matmul(a, b, **swapped, dtype=a.dtype.arithmetic, name="gemm")
    shift = c if beta and c is not None else 0
    # Whole factors keep a product of integers exact.
    p, q = (int(factor) if factor.is_integer() else factor for factor in (alpha, beta))
    return ops.elementwise(lambda total, extra: p * total + q * extra, product, shift, name="gemm", dtype=a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, *operands)
