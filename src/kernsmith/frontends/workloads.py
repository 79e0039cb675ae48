"""Built-in workloads: the YOLO convolutions, and the operators of the MetaSchedule and FlexTensor papers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernsmith import lang, ops
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.lang import Module, Tensor, Value

# Input channels, image size, output channels, kernel size and stride of layers 1 to 15.
YOLO_LAYERS = {
    1: (3, 448, 64, 7, 2),
    2: (64, 112, 192, 3, 1),
    3: (192, 56, 128, 1, 1),
    4: (128, 56, 256, 3, 1),
    5: (256, 56, 256, 1, 1),
    6: (256, 56, 512, 3, 1),
    7: (512, 28, 256, 1, 1),
    8: (256, 28, 512, 3, 1),
    9: (512, 28, 512, 1, 1),
    10: (512, 28, 1024, 3, 1),
    11: (1024, 14, 512, 1, 1),
    12: (512, 14, 1024, 3, 1),
    13: (1024, 14, 1024, 3, 1),
    14: (1024, 14, 1024, 3, 2),
    15: (1024, 7, 1024, 3, 1),
}


class _Maker:
    """Makes one workload's tensors, in one type."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self.inputs: list[Tensor] = []
        self._random = np.random.default_rng(0)

    def input(self, *shape: int, name: str = "x") -> Tensor:
        self.inputs.append(lang.placeholder(shape, self.dtype, name))
        return self.inputs[-1]

    def constant(self, values: Any, name: str) -> Tensor:
        return lang.constant(np.asarray(values).astype(self.dtype.numpy, copy=False), name)

    def weight(self, *shape: int, terms: int, name: str = "weight") -> Tensor:
        """Scaled so that a sum of `terms` products stays near one."""
        return self.constant(self._random.standard_normal(shape, np.float32) / math.sqrt(terms), name)


def _yolo(layer: int, make: _Maker) -> Tensor:
    channels, size, outputs, kernel, stride = YOLO_LAYERS[layer]
    last = make.dtype.is_half
    x = make.input(1, size, size, channels) if last else make.input(1, channels, size, size)
    weight = make.weight(outputs, channels, kernel, kernel, terms=channels * kernel**2)
    return ops.conv(x, weight, stride=stride, padding=kernel // 2, channels_last=last, name=make.name)


def _conv(space: Sequence[int], channels: int, outputs: int, kernel: int, make: _Maker, **options: int) -> Tensor:
    window = (channels // options.get("groups", 1), *[kernel] * len(space))
    weight = make.weight(outputs, *window, terms=math.prod(window))
    settings: dict[str, Any] = {"stride": 2, "padding": kernel // 2, **options}
    return ops.conv(make.input(1, *space, channels), weight, channels_last=True, name=make.name, **settings)


_c2d = partial(_conv, (224, 224), 3, 64, 7)


def _cbr(make: _Maker) -> Tensor:
    x = _c2d(make)
    mean, scale, shift = (make.weight(64, terms=1, name=name) for name in ("mean", "scale", "shift"))
    variance = make.constant(np.linspace(0.5, 1.5, 64), "variance")
    return ops.relu(ops.batch_norm(x, mean, variance, scale, shift, axis=3))


def _t2d(make: _Maker) -> Tensor:
    x, weight = make.input(1, 4, 4, 512), make.weight(512, 256, 4, 4, terms=512 * 4)
    return ops.conv_transpose(x, weight, stride=2, padding=1, channels_last=True, name=make.name)


def _cap(make: _Maker) -> Tensor:
    x, weight = make.input(1, 16, 16, 4, 4, 32), make.weight(3, 3, 4, 4, 32, 32, terms=3 * 3 * 4 * 32)
    r, s, k, c = (lang.reduce_axis(extent, name) for name, extent in zip("rskc", (3, 3, 4, 32), strict=True))

    def element(n: Value, h: Value, w: Value, i: Value, j: Value, o: Value) -> Value:
        pose = x.get((n, 2 * h + r - 1, 2 * w + s - 1, i, k, c))
        return lang.sum(pose * weight[r, s, k, j, c, o], axis=[r, s, k, c])

    return lang.compute((1, 8, 8, 4, 4, 32), element, make.name)


def _gmm(make: _Maker) -> Tensor:
    return ops.matmul(make.input(1, 128, 128, name="a"), make.input(1, 128, 128, name="b"), name=make.name)


def _tbg(make: _Maker) -> Tensor:
    query, key = make.input(1, 128, 12, 64, name="query"), make.input(1, 128, 12, 64, name="key")
    return ops.matmul(ops.transpose(query, (0, 2, 1, 3)), ops.transpose(key, (0, 2, 3, 1)), name=make.name)


def _gemv(make: _Maker) -> Tensor:
    x, weight, k = make.input(1024), make.weight(1024, 1024, terms=1024), lang.reduce_axis(1024)
    return lang.compute((1024,), lambda i: lang.sum(weight[i, k] * x[k], axis=k), make.name)


def _bilinear(make: _Maker) -> Tensor:
    a, b, weight = make.input(128, 64, name="a"), make.input(128, 96, name="b"), make.weight(64, 64, 96, terms=64 * 96)
    k, m = lang.reduce_axis(64, "k"), lang.reduce_axis(96, "m")
    return lang.compute((128, 64), lambda i, j: lang.sum(a[i, k] * weight[j, k, m] * b[i, m], axis=[k, m]), make.name)


def _transposed(space: Sequence[int], channels: int, outputs: int, make: _Maker) -> Tensor:
    """Kernel 4, stride 2 and padding 1, which doubles each size. Channels are last."""
    x = make.input(1, *space, channels)
    weight = make.weight(channels, outputs, *[4] * len(space), terms=channels * 2 ** len(space))
    c, taps = lang.reduce_axis(channels, "c"), [lang.reduce_axis(2, f"r{axis}") for axis in range(len(space))]

    def element(n: Value, *rest: Value) -> Value:
        # Input i reaches output 2i + r - 1, so only the two taps of the right parity reach each output.
        *place, o = rest
        sources = [(p + 1) // 2 - tap for p, tap in zip(place, taps, strict=True)]
        offsets = [(p + 1) % 2 + 2 * tap for p, tap in zip(place, taps, strict=True)]
        return lang.sum(x.get((n, *sources, c)) * weight[(c, o, *offsets)], axis=[*taps, c])

    return lang.compute((1, *(2 * size for size in space), outputs), element, make.name)


def _mttkrp(make: _Maker) -> Tensor:
    x, b, c = make.input(128, 128, 128), make.input(128, 32, name="b"), make.input(128, 32, name="c")
    k, m = lang.reduce_axis(128, "k"), lang.reduce_axis(128, "m")
    return lang.compute((128, 32), lambda i, j: lang.sum(x[i, k, m] * b[k, j] * c[m, j], axis=[k, m]), make.name)


def _block_circulant(make: _Maker) -> Tensor:
    """A linear layer whose matrix is made of circulant blocks, each stored as its first column."""
    block = 16
    x, weight, k = make.input(64, 1024), make.weight(64, 64, block, terms=1024), lang.reduce_axis(1024)
    return lang.compute(
        (64, 1024), lambda n, i: lang.sum(weight[i // block, k // block, (i - k) % block] * x[n, k], axis=k), make.name
    )


def _shift(make: _Maker) -> Tensor:
    """Each channel moves to one of the nine places of a 3x3 window, in turn."""
    x = make.input(1, 56, 56, 144)
    return lang.compute(x.shape, lambda n, h, w, c: x.get((n, h + c // 3 % 3 - 1, w + c % 3 - 1, c)), make.name)


OPERATORS: dict[str, Callable[[_Maker], Tensor]] = {
    "c1d": partial(_conv, (256,), 64, 128, 3),
    "c2d": _c2d,
    "c3d": partial(_conv, (16, 224, 224), 3, 64, 7),
    "dil": partial(_c2d, dilation=2),
    "cbr": _cbr,
    "dep": partial(_conv, (112, 112), 32, 32, 3, stride=1, groups=32),
    "grp": partial(_conv, (56, 56), 64, 128, 3, groups=4),
    "t2d": _t2d,
    "cap": _cap,
    "gmm": _gmm,
    "tbg": _tbg,
    "nrm": lambda make: ops.norm(make.input(1, 256, 256), axis=(1, 2), name=make.name),
    "sfm": lambda make: ops.softmax(make.input(256, 256), name=make.name),
    "gemv": _gemv,
    "bilinear": _bilinear,
    "t1d": partial(_transposed, (256,), 128, 64),
    "t3d": partial(_transposed, (8, 8, 8), 64, 32),
    "mttkrp": _mttkrp,
    "block-circulant": _block_circulant,
    "shift": _shift,
}


def is_workload(source: str) -> bool:
    return source.startswith(("yolo:", "op:"))


def workload(source: str, dtype: Any = "float32") -> Module:
    """The module that `yolo:9` or `op:t2d` names. `yolo:1-15` and `op:gmm,sfm` are several side by side."""
    wanted = DType.of(dtype)
    if not wanted.is_float:
        raise Error(f"built-in workloads take a floating-point type, not {wanted}")
    parts = _parts(source)
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for name, define in parts.items():
        make, prefix = _Maker(name, wanted), f"{name}." * (len(parts) > 1)
        outputs[f"{prefix}y"] = define(make)
        inputs |= {prefix + tensor.name: tensor for tensor in make.inputs}
    return lang.function(inputs, outputs)


def _parts(source: str) -> dict[str, Callable[[_Maker], Tensor]]:
    family, _, listed = source.partition(":")
    parts: dict[str, Callable[[_Maker], Tensor]] = {}
    for item in listed.split(","):
        span = re.fullmatch(r"([0-9]{1,2})(?:-([0-9]{1,2}))?", item)
        if family == "op" and item in OPERATORS:
            parts[item] = OPERATORS[item]
        elif family == "yolo" and span and 1 <= int(span[1]) <= (last := int(span[2] or span[1])) <= len(YOLO_LAYERS):
            parts |= {f"yolo{layer}": partial(_yolo, layer) for layer in range(int(span[1]), last + 1)}
        else:
            raise Error(
                f"unknown workload {source!r}: use yolo:1 to yolo:{len(YOLO_LAYERS)}, a range such as yolo:3-5, "
                f"or op: and one of {', '.join(OPERATORS)}"
            )
    return parts
