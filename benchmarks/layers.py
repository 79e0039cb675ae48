"""Every kind of operator in the library as a PyTorch function, at sizes drawn from a seed. Its ONNX is exported."""

from __future__ import annotations

import io
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F

Shape = tuple[int, ...]
# The ranges of an image's channels and side, and of a sequence's length and width.
SCALES = {
    "tiny": ((2, 8), (4, 12), (2, 12), (4, 32)),
    "odd": ((17, 70), (19, 60), (30, 150), (70, 400)),
    "large": ((100, 260), (70, 130), (400, 900), (700, 1600)),
}


@dataclass(frozen=True)
class Positions:
    """An int64 argument that counts along an axis of this length."""

    shape: Shape
    length: int


@dataclass(frozen=True)
class Layer:
    """`function` takes the inputs and then the weights."""

    function: Callable[..., torch.Tensor]
    inputs: list[Shape | Positions]
    weights: list[Shape] = field(default_factory=list)
    positive: bool = False
    has_layouts: bool = False  # PyTorch may run it with channels first or last.

    def arrays(self, dtype: str) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        draw = np.random.default_rng(0)

        def drawn(form: Shape | Positions, scale: float = 1) -> np.ndarray:
            if isinstance(form, Positions):
                return draw.integers(0, form.length, form.shape)
            values = draw.uniform(0.05, 0.95, form) if self.positive else scale * draw.standard_normal(form)
            return values.astype(dtype)

        inputs = {f"x{n}": drawn(form) for n, form in enumerate(self.inputs)}
        return inputs, {f"w{n}": drawn(shape, math.prod(shape[1:]) ** -0.5) for n, shape in enumerate(self.weights)}

    def model(self, dtype: str, output_shape: Shape) -> onnx.ModelProto:
        inputs, weights = ({name: torch.from_numpy(a) for name, a in arrays.items()} for arrays in self.arrays(dtype))
        module, file = torch.nn.Module(), io.BytesIO()
        module.forward = lambda *arguments: self.function(*arguments, *weights.values())
        # The tracing exporter takes milliseconds, where the newer one takes seconds.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (*inputs.values(),), file, input_names=[*inputs], dynamo=False, opset_version=20)
        return onnx.load_from_string(file.getvalue())


def _recurrent(run: Callable[..., Any], gates: int, n: int, t: int, d: int) -> Layer:
    def function(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        start = x.new_zeros(1, n, d)
        return run(x, (start, start) if gates == 4 else start, weights, True, 1, 0.0, False, False, False)[0]

    return Layer(function, [(t, n, d)], [(gates * d, d), (gates * d, d), (gates * d,), (gates * d,)])


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _quantised(x: torch.Tensor) -> torch.Tensor:
    return torch.fake_quantize_per_tensor_affine(x.float(), 0.03125, 128, 0, 255)


def _layers(n: int, c: int, h: int, w: int, t: int, d: int) -> dict[str, Layer]:
    image, even, tokens, heads = (n, c, h, w), (n, 4 * -(-c // 4), h // 2 * 2, w // 2 * 2), (n, t, d), (n, 4, t, 40)
    of_tokens = {
        **{name: getattr(torch, name) for name in "abs neg floor round sign exp erf sin cos tanh atan sigmoid".split()},
        **{name: getattr(F, name) for name in "relu gelu silu elu softplus mish hardswish leaky_relu softsign".split()},
        "clip": lambda x: x.clamp(-1, 2),
        "cast": lambda x: x.half(),
        "quantize": _quantised,
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "sum of all": lambda x: x.square().sum(),
        "sum of rows": lambda x: x.sum(-1),
        "max of columns": lambda x: x.amax(1),
        "variance": lambda x: x.var(-1),
        "norm": lambda x: x.norm(dim=-1),
        "normalize": lambda x: F.normalize(x, dim=-1),
        "argmax": lambda x: x.argmax(-1),
        "any": lambda x: (x > 2).any(-1),
        "top_k": lambda x: x.topk(min(5, d))[0],
        "sort": lambda x: x.sort()[0],
        "cumsum of rows": lambda x: x.cumsum(-1),
        "cumsum of columns": lambda x: x.cumsum(1),
        "transpose": lambda x: x.transpose(1, 2).contiguous(),
        "slice": lambda x: x[:, 1:, ::2].contiguous(),
        "flip": lambda x: x.flip(-1),
        "roll": lambda x: x.roll(3, -1),
        "tile": lambda x: x.repeat(1, 2, 2),
        "tril": torch.tril,
    }
    of_images = {
        "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "avg_pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
        "global_pool": lambda x: x.mean((2, 3)),
        "softmax of channels": lambda x: x.softmax(1),
        "argmax of channels": lambda x: x.argmax(1),
        "instance_norm": F.instance_norm,
        "local_response_norm": lambda x: F.local_response_norm(x, 5),
        "channels last": lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "pad": lambda x: F.pad(x, (1, 2, 2, 1)),
        "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
        "nearest": lambda x: F.interpolate(x, scale_factor=2),
        "bilinear": lambda x: F.interpolate(x, (h + 9, w + 13), mode="bilinear"),
        "bicubic": lambda x: F.interpolate(x, (h + 9, w + 13), mode="bicubic"),
        "unfold": lambda x: F.unfold(x, 3, stride=2),
    }
    pairs = {
        "add": torch.add,
        "divide": torch.div,
        "maximum": torch.maximum,
        "less": torch.lt,
        "where": lambda x, y: torch.where(x > 0, x, y),
        "concat": lambda x, y: torch.cat([x, y], -1),
        "stack": lambda x, y: torch.stack([x, y], -1),
        "matmul": lambda x, y: x @ y.transpose(1, 2),
        "einsum": lambda x, y: torch.einsum("ntd,ntd->nt", x, y),
    }
    return {
        **{name: Layer(function, [tokens]) for name, function in of_tokens.items()},
        **{name: Layer(function, [image]) for name, function in of_images.items()},
        **{name: Layer(function, [tokens, tokens]) for name, function in pairs.items()},
        **{name: Layer(getattr(torch, name), [tokens], positive=True) for name in "log sqrt rsqrt tan asin".split()},
        "power": Layer(torch.pow, [tokens, tokens], positive=True),
        "mod": Layer(torch.fmod, [tokens, tokens], positive=True),
        "prod": Layer(lambda x: (x + 0.54).prod(-1), [tokens], positive=True),
        "bias": Layer(torch.add, [image], [(c, 1, 1)]),
        "batch_norm": Layer(F.batch_norm, [image], [(c,)] * 4, positive=True),
        "group_norm": Layer(lambda x, *affine: F.group_norm(x, 4, *affine), [even], [even[1:2]] * 2),
        "layer_norm": Layer(lambda x, *affine: F.layer_norm(x, (d,), *affine), [tokens], [(d,)] * 2),
        "rms_norm": Layer(lambda x, g: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * g, [tokens], [(d,)]),
        "depth_to_space": Layer(lambda x: F.pixel_shuffle(x, 2), [even]),
        "space_to_depth": Layer(lambda x: F.pixel_unshuffle(x, 2), [even]),
        "grid_sample": Layer(lambda x, at: F.grid_sample(x, at / 2, align_corners=False), [image, (n, h, w, 2)]),
        "embedding": Layer(F.embedding, [Positions((n, t), 5000)], [(5000, d)]),
        "take": Layer(lambda x, at: x.index_select(2, at), [tokens, Positions((d // 2,), d)]),
        "take_along_axis": Layer(lambda x, at: x.gather(2, at), [tokens, Positions(tokens, d)]),
        "scatter_add": Layer(lambda x, at, y: x.scatter_add(2, at, y), [tokens, Positions(tokens, d), tokens]),
        "one_hot": Layer(lambda at: F.one_hot(at, d), [Positions((n, t), d)]),
        "rotary_embedding": Layer(_rotated, [heads], [heads[2:]] * 2),
        "attention": Layer(F.scaled_dot_product_attention, [heads] * 3),
        "causal attention": Layer(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [heads] * 3),
        "linear": Layer(F.linear, [tokens], [(d + 5, d), (d + 5,)]),
        "gemv": Layer(F.linear, [(n, d)], [(3 * d, d)]),
        "conv 1x1": Layer(F.conv2d, [image], [(c + 7, c, 1, 1), (c + 7,)]),
        "conv 3x3": Layer(lambda x, k: F.conv2d(x, k, padding=1), [image], [(c + 7, c, 3, 3)]),
        "conv strided": Layer(lambda x, k: F.conv2d(x, k, stride=2, padding=1), [image], [(c + 7, c, 3, 3)]),
        "conv depthwise": Layer(lambda x, k: F.conv2d(x, k, padding=2, groups=c), [image], [(c, 1, 5, 5)]),
        "conv 1-D": Layer(lambda x, k: F.conv1d(x, k, padding=2), [(n, c, h * w)], [(c + 7, c, 5)]),
        "conv_transpose": Layer(lambda x, k: F.conv_transpose2d(x, k, stride=2), [image], [(c, c // 2, 2, 2)]),
        "rnn": _recurrent(torch.rnn_tanh, 1, n, t // 2, d // 2),
        "gru": _recurrent(torch.gru, 3, n, t // 2, d // 2),
        "lstm": _recurrent(torch.lstm, 4, n, t // 2, d // 2),
    }


LAYERS = tuple(_layers(1, 4, 4, 4, 4, 4))


def layer(name: str, scale: str, batch: int, seed: int) -> Layer:
    draw = random.Random(f"{name} {scale} {seed}")
    channels, side, length, width = SCALES[scale]
    return _layers(batch, *(draw.randint(*span) for span in (channels, side, side, length, width)))[name]
