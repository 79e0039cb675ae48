"""Normalisations. Statistics are held in float32 at least, and a variance is taken of centred values."""

from __future__ import annotations

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.lang import Tensor, Value
from kernsmith.ops.arguments import Axes, axis_of, check_broadcast, element, rank_of, replaced, widened
from kernsmith.ops.elementwise import elementwise
from kernsmith.ops.reductions import count_over, moments, p_norm, reduce
from kernsmith.ops.views import reshape


def inverse_deviation(variance: Tensor, epsilon: float, *, name: str = "inverse_deviation") -> Tensor:
    return elementwise(lambda value: 1 / lang.sqrt(widened(value) + epsilon), variance, name=name)


def standardize(
    x: Tensor, centre: Tensor | None, scale: Tensor | None, weight: Tensor | None, bias: Tensor | None, *, name: str
) -> Tensor:
    """`(x - centre) * scale * weight + bias` in the type of `x`, less the parts that are None."""
    for part, what in ((weight, "weight"), (bias, "bias")):
        check_broadcast(part, x.shape, f"the {what} of {name}")

    def normal(*at: Value) -> Value:
        value = x[at] if centre is None else x[at] - element(centre, at)
        for factor in (scale, weight):
            value = value if factor is None else value * element(factor, at)
        return value if bias is None else value + element(bias, at)

    return lang.compute(x.shape, normal, name, x.dtype)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    *,
    name: str = "layer_norm",
) -> Tensor:
    """Normalises over `axis`, which may be several."""
    centre, variance = moments(x, axis, name=name)
    return standardize(x, centre, inverse_deviation(variance, epsilon, name=f"{name}.scale"), weight, bias, name=name)


def rms_norm(
    x: Tensor, weight: Tensor | None = None, axis: Axes = -1, epsilon: float = 1e-5, *, name: str = "rms_norm"
) -> Tensor:
    power = reduce(
        x, axis, True, lambda at, k: lang.sum(lang.square(widened(x[at])), k) / count_over(x, axis), f"{name}.power"
    )
    return standardize(x, None, inverse_deviation(power, epsilon, name=f"{name}.scale"), weight, None, name=name)


def _along(values: Tensor | None, x: Tensor, axis: int, name: str) -> Tensor | None:
    """A vector of one value for each channel, shaped to broadcast against `x`."""
    if values is None:
        return None
    if rank_of(values, name) != 1 or values.shape[0] != x.shape[axis]:
        raise Error(f"{name} has {x.shape[axis]} channels, but {values.name!r} has shape {values.shape}")
    return reshape(values, (x.shape[axis], *[1] * (x.ndim - axis - 1)), name=f"{name}.channels")


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    *,
    name: str = "batch_norm",
) -> Tensor:
    """With given statistics for each channel along `axis`. It is one product and one sum, which fold into weights."""
    axis = axis_of(axis, rank_of(x, name))
    scale = inverse_deviation(variance, epsilon, name=f"{name}.scale")
    if weight is not None:
        scale = elementwise(lambda a, b: a * b, scale, weight, name=f"{name}.scale")
    shift = elementwise(lambda b, m, s: b - m * s, 0 if bias is None else bias, mean, scale, name=f"{name}.shift")
    return standardize(x, None, None, _along(scale, x, axis, name), _along(shift, x, axis, name), name=name)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    *,
    name: str = "group_norm",
) -> Tensor:
    """Normalises each group of the channels along `axis`, over all axes but the first."""
    axis = axis_of(axis, rank_of(x, name, 2))
    if groups < 1 or x.shape[axis] % groups != 0:
        raise Error(f"{name} cannot divide {x.shape[axis]} channels into {groups} groups")
    parts = (groups, x.shape[axis] // groups)
    grouped = reshape(x, replaced(x.shape, axis, *parts), name=f"{name}.groups")
    scale, shift = (
        None if values is None else reshape(values, (*parts, *values.shape[1:]), name=f"{name}.channels")
        for values in (_along(weight, x, axis, name), _along(bias, x, axis, name))
    )
    over = [a for a in range(1, grouped.ndim) if a != axis]
    return reshape(layer_norm(grouped, scale, shift, over, epsilon, name=name), x.shape, name=name)


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    *,
    name: str = "instance_norm",
) -> Tensor:
    """Normalises each channel along `axis` of each batch item."""
    axis = axis_of(axis, rank_of(x, name, 2))
    over = [a for a in range(1, x.ndim) if a != axis]
    return layer_norm(x, _along(weight, x, axis, name), _along(bias, x, axis, name), over, epsilon, name=name)


def normalize(x: Tensor, p: float = 2, axis: Axes = -1, *, name: str = "normalize") -> Tensor:
    """`x` divided by its p-norm, and zero where that is zero."""
    lengths = reduce(x, axis, True, lambda at, over: widened(p_norm(x[at], p, over)), f"{name}.norm")
    return elementwise(lambda v, length: lang.where(length == 0, 0, v / length), x, lengths, name=name, dtype=x.dtype)


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, *, name: str = "lrn"
) -> Tensor:
    """Divides by a power of the mean square over `size` neighbouring channels along axis 1."""
    rank_of(x, name, 2)

    def normal(*at: Value) -> Value:
        k = lang.reduce_axis(size, "k")
        energy = lang.sum(lang.square(widened(x.get(replaced(at, 1, at[1] + k - (size - 1) // 2)))), k)
        return x[at] * (bias + alpha / size * energy) ** -beta

    return lang.compute(x.shape, normal, name, x.dtype)
