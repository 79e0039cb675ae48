"""ATen's operators in terms of the operator library, by name or by name and overload.

A function with a parameter `out` gets a placeholder with the shape and type of its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernsmith.frontends.torch import arithmetic, layers, movement, recurrent

OPERATORS: dict[str, Callable[..., Any]] = (
    arithmetic.OPERATORS | layers.OPERATORS | movement.OPERATORS | recurrent.OPERATORS
)

# Export would break these into pieces that fuse or round worse than the library's own definitions.
KEPT_WHOLE = frozenset(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    bilinear einsum group_norm hardsigmoid hardswish layer_norm linear matmul mish pad rms_norm roll
    scaled_dot_product_attention silu tril triu upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """.split()
)
