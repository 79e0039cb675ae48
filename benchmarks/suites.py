"""The sets of cases: fixed ones for the CPU and for CUDA, and one drawn from a seed."""

from __future__ import annotations

import collections
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.architectures import ARCHITECTURES
from benchmarks.cases import Case
from benchmarks.layers import LAYERS, SCALES
from benchmarks.models import HALF_MODELS, MODELS
from kernsmith.frontends.workloads import YOLO_LAYERS


def product(kind: str, m: int, k: int, n: int, dtype: str = "float32") -> Case:
    return Case(_named(f"{kind} {m}x{k}x{n}", dtype), kind, {"m": m, "k": k, "n": n}, dtype)


def yolo_layer(number: int, dtype: str = "float32") -> Case:
    """Float16 is channels last."""
    channels, size, filters, kernel, stride = YOLO_LAYERS[number]
    parameters = {"channels": channels, "size": (size, size), "filters": filters, "kernel": kernel, "stride": stride}
    return Case(_named(f"yolo C{number:02}", dtype), "conv", parameters | {"channels_last": dtype == "float16"}, dtype)


def attention(length: int, causal: bool = False, dtype: str = "float32") -> Case:
    name = _named(f"{'causal ' * causal}attention 12x{length}x64", dtype)
    return Case(name, "attention", {"heads": 12, "length": length, "width": 64, "causal": causal}, dtype)


def operator_set() -> list[Case]:
    depthwise = {"channels": 32, "size": (112, 112), "filters": 32, "kernel": 3, "groups": 32}
    return [
        product("matmul", 1024, 1024, 1024),
        product("matmul", 1021, 509, 1031),
        product("linear", 4, 2048, 768),
        Case("conv 3x3 64>64 56x56", "conv", {"channels": 64, "size": (56, 56), "filters": 64, "kernel": 3}),
        *map(yolo_layer, (8, 9, 15)),
        Case("depthwise 3x3 32 112x112", "conv", depthwise),
        Case("softmax 1024x1024", "softmax", {"rows": 1024, "columns": 1024}),
        attention(512),
    ]


def gpu_linear_layers() -> list[Case]:
    small = [(1, 2048, 768), (4, 2048, 768), (16, 4096, 4096), (128, 768, 3072), (1021, 509, 1031)]
    cases = [product("linear", *sizes, "float16") for sizes in (*small, (1024,) * 3, (4096,) * 3)]
    return [*cases, replace(product("linear_4_bit", 1, 4096, 4096, "float16"), copies=20)]


def random_cases(seed: int, count: int) -> list[Case]:
    """Every kind in turn, at sizes that are spread evenly in their logarithm and so are seldom round."""
    draw = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    def conv(rank: int, longest: int, **fixed: int) -> tuple[str, dict[str, Any]]:
        lengths = tuple(size(longest // 8, longest) for _ in range(rank))
        window = {"kernel": draw.choice((1, 3, 3, 5)[: 6 - rank]), "stride": draw.choice((1, 1, 2))}
        return "conv", {"channels": size(8, 200), "size": lengths, "filters": size(16, 300)} | window | fixed

    def grouped(groups: int, channels: int, filters: int) -> tuple[str, dict[str, Any]]:
        return conv(2, 100, channels=groups * channels, filters=groups * filters, groups=groups, kernel=3)

    def three_axes() -> tuple[int, ...]:
        return size(8, 100), size(20, 300), size(20, 300)

    kinds: list[Callable[[], tuple[str, dict[str, Any]]]] = [
        lambda: ("matmul", {"m": size(50, 1500), "k": size(50, 1500), "n": size(50, 1500)}),
        lambda: ("linear", {"m": size(1, 400), "k": size(200, 4000), "n": size(200, 4000)}),
        lambda: conv(2, 100),
        lambda: ("attention", {"heads": size(2, 16), "length": size(40, 700), "width": draw.choice((32, 40, 64, 80))}),
        lambda: ("layer_norm", {"rows": size(20, 2000), "columns": size(100, 4000)}),
        lambda: grouped(size(16, 400), 1, 1),
        lambda: ("mean", {"shape": three_axes(), "axis": draw.randrange(3)}),
        lambda: ("transpose", {"shape": three_axes(), "order": draw.choice([(0, 2, 1), (2, 0, 1), (1, 2, 0)])}),
        lambda: ("softmax", {"rows": size(20, 2000), "columns": size(30, 4000)}),
        lambda: ("conv_transpose", conv(2, 50, kernel=draw.choice((3, 4)), stride=2)[1]),
        lambda: grouped(size(2, 8), size(4, 40), size(4, 40)),
        lambda: conv(1, 3000, kernel=draw.choice((3, 5, 7)), dilation=draw.choice((1, 2, 4))),
        lambda: conv(3, 32, channels=size(3, 40), filters=size(8, 64)),
        lambda: ("matmul", {"batch": (size(2, 40),), "m": size(10, 300), "k": size(10, 300), "n": size(10, 300)}),
    ]
    cases = []
    for number in range(count):
        kind, parameters = kinds[number % len(kinds)]()
        values = {name: "x".join(map(str, v)) if isinstance(v, tuple) else v for name, v in parameters.items()}
        cases.append(Case(" ".join([kind, *(f"{name}={value}" for name, value in values.items())]), kind, parameters))
    return cases


def layer_cases(seed: int) -> list[Case]:
    """Every kind of operator at each scale, and in a batch too unless it is large."""
    forms = [(scale, batch) for scale in SCALES for batch in (1, 32) if batch == 1 or scale != "large"]
    return [
        Case(f"{name}, {scale}, batch {batch}", "layer", {"name": name, "scale": scale, "batch": batch, "seed": seed})
        for name in LAYERS
        for scale, batch in forms
    ]


def architecture_cases(seed: int) -> list[Case]:
    return [
        Case(f"small {name}, batch {batch}", "architecture", {"name": name, "batch": batch, "seed": seed})
        for name in ARCHITECTURES
        for batch in (1, 32)
    ]


def through(cases: Sequence[Case], interfaces: Sequence[str]) -> list[Case]:
    """Each case through each interface."""
    return [replace(case, name=f"{case.name}, {way}", interface=way) for case in cases for way in interfaces]


def sampled(cases: Sequence[Case], count: int, seed: int) -> list[Case]:
    """So many of the cases, in their order, shared evenly among the interfaces."""
    shuffled = random.Random(seed).sample(cases, len(cases))
    turns = collections.defaultdict(itertools.count)
    chosen = {case.name for case in sorted(shuffled, key=lambda case: next(turns[case.interface]))[:count]}
    return [case for case in cases if case.name in chosen]


def _named(name: str, dtype: str) -> str:
    return name if dtype == "float32" else f"{name} {dtype}"


_FIXED: dict[str, Callable[[], list[Case]]] = {
    "operators": operator_set,
    "yolo": lambda: [yolo_layer(number) for number in YOLO_LAYERS],
    "models": lambda: [Case(name, name) for name in MODELS],
    "bfloat16": lambda: [Case(f"{name} bfloat16", name, precision="bfloat16") for name in MODELS],
    "quantised": lambda: [Case(f"{name} quantised", name, quantised=True) for name in ("resnet50", "minilm")],
    "gpu-linear": gpu_linear_layers,
    "gpu-yolo": lambda: [yolo_layer(number, dtype) for dtype in ("float32", "float16") for number in YOLO_LAYERS],
    "gpu-models": lambda: [Case(name, name, dtype="float16") for name in HALF_MODELS],
    "gpu-attention": lambda: [
        attention(n, causal, "float16") for causal in (False, True) for n in (128, 512, 1024, 4096)
    ],
}
_DRAWN: dict[str, Callable[[int], list[Case]]] = {"layers": layer_cases, "architectures": architecture_cases}
SUITES = (*_FIXED, "random", *_DRAWN)


def cases_of(suite: str, seed: int, count: int) -> list[Case]:
    if suite in _DRAWN:
        return _DRAWN[suite](seed)
    return random_cases(seed, count) if suite == "random" else _FIXED[suite]()
