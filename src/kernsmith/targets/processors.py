"""Processors by name: the instruction-set features that generated code may use, and what follows from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernsmith.ir.errors import Error
from kernsmith.targets.hardware import Cpu

KIB = 1024
MIB = 1024 * KIB
CACHE_LINE = 64

# Each usable feature, after the ones that it needs. Names are LLVM's.
FEATURES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse4.2": (),
        "popcnt": (),
        "bmi": (),
        "bmi2": (),
        "lzcnt": (),
        "movbe": (),
        "avx": ("sse4.2",),
        "avx2": ("avx",),
        "fma": ("avx",),
        "f16c": ("avx",),
        "avxvnni": ("avx2",),
        "avx512f": ("avx2", "fma", "f16c"),
        "avx512cd": ("avx512f",),
        "avx512dq": ("avx512f",),
        "avx512bw": ("avx512f",),
        "avx512vl": ("avx512f",),
        "avx512vnni": ("avx512f",),
        "avx512bf16": ("avx512bw",),
        "avx512fp16": ("avx512bw",),
    },
    "aarch64": {
        "neon": (),
        "fullfp16": ("neon",),
        "fp16fml": ("fullfp16",),
        "dotprod": ("neon",),
        "i8mm": ("neon",),
        "bf16": ("neon",),
    },
}

# Always switched off. LLVM would slip these into ordinary code, and tie a saved model to one maker for no gain.
UNUSED_FEATURES = {
    "x86_64": (
        *("sse4a", "xop", "fma4", "tbm", "gfni", "adx", "prfchw", "avxifma", "avxneconvert", "avxvnniint8"),
        *("avxvnniint16", "avx512vbmi", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "avx512ifma", "avx10.1"),
        *("egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"),
    ),
    "aarch64": ("sve", "sme"),
}

_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl")
_ARMV82 = ("neon", "fullfp16", "dotprod")

MODELS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        **dict.fromkeys(("x86-64-v2", "nehalem", "westmere"), _V2),
        "x86-64": (),
        "sandybridge": (*_V2, "avx"),
        "ivybridge": (*_V2, "avx", "f16c"),
        **dict.fromkeys(("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake"), _V3),
        **dict.fromkeys(("znver1", "znver2", "znver3"), _V3),
        **dict.fromkeys(("alderlake", "raptorlake", "meteorlake"), (*_V3, "avxvnni")),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512"), _V4),
        **dict.fromkeys(("cascadelake", "icelake-client", "icelake-server", "tigerlake"), (*_V4, "avx512vnni")),
        **dict.fromkeys(("cooperlake", "znver4"), (*_V4, "avx512vnni", "avx512bf16")),
        "znver5": (*_V4, "avx512vnni", "avx512bf16", "avxvnni"),
        **dict.fromkeys(
            ("sapphirerapids", "emeraldrapids", "graniterapids"),
            (*_V4, "avx512vnni", "avx512bf16", "avx512fp16", "avxvnni"),
        ),
    },
    "aarch64": {
        **dict.fromkeys(("generic", "cortex-a53", "cortex-a57", "cortex-a72", "cortex-a73"), ("neon",)),
        **dict.fromkeys(("cortex-a55", "cortex-a76", "cortex-a78", "cortex-x1", "neoverse-n1"), _ARMV82),
        "apple-m1": (*_ARMV82, "fp16fml"),
        **dict.fromkeys(("neoverse-v1", "neoverse-n2", "neoverse-v2"), (*_ARMV82, "i8mm", "bf16")),
        **dict.fromkeys(("apple-m2", "apple-m3"), (*_ARMV82, "fp16fml", "i8mm", "bf16")),
    },
}


def architecture_of(triple: str) -> str:
    name = triple.split("-")[0]
    name = {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
    if name not in FEATURES:
        raise Error(f"cannot make code for {triple!r}: the triple must start with {' or '.join(FEATURES)}")
    return name


def switched(triple: str, features: Iterable[str], switches: Mapping[str, bool]) -> frozenset[str]:
    """The features after the switches. One switched on brings those it needs; one switched off takes its users."""
    needs = FEATURES[architecture_of(triple)]
    if unknown := [name for name in switches if name not in needs]:
        raise Error(f"unknown feature or limit {unknown[0]!r} for {triple}: the features are {', '.join(needs)}")
    wanted = {*features, *(name for name, on in switches.items() if on)}
    for name in reversed(needs):
        if name in wanted:
            wanted.update(needs[name])
    kept: set[str] = set()
    for name, needed in needs.items():
        if name in wanted and switches.get(name, True) and kept.issuperset(needed):
            kept.add(name)
    return frozenset(kept)


def vector_unit(features: frozenset[str]) -> tuple[int, int]:
    """The width in bytes of the vector registers, and their number."""
    if "avx512f" in features:
        return 64, 32
    if "avx" in features:
        return 32, 16
    return 16, 32 if "neon" in features else 16


def found_cpu(triple: str, model: str, features: frozenset[str], threads: int, caches: Mapping[int, int]) -> Cpu:
    """A processor that is present, here or elsewhere. Its system may not tell the bytes of each level of cache."""
    l1_bytes, l2_bytes = caches.get(1, 32 * KIB), caches.get(2, 256 * KIB)
    return Cpu(triple, model, features, threads, *vector_unit(features), l1_bytes, l2_bytes, caches.get(3, l2_bytes))


def named_cpu(triple: str, model: str | None, threads: int) -> Cpu:
    """A processor that need not be present, with cache sizes that most of its kind reach."""
    models = MODELS[architecture_of(triple)]
    model = model or next(iter(models))
    if model not in models:
        raise Error(f"unknown processor {model!r} for {triple}: use one of {', '.join(models)}, and -mattr to adjust")
    features = frozenset(models[model])
    l2_bytes = MIB if "avx512f" in features else 256 * KIB
    return Cpu(triple, model, features, threads, *vector_unit(features), 32 * KIB, l2_bytes, 8 * MIB)
