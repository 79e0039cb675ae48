"""What differs between the languages of the C family. Half types are held as their bits in all of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Memory, Op

C_TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "signed char",
    DType.INT16: "short",
    DType.INT32: "int",
    DType.UINT8: "uchar",
    DType.UINT16: "ushort",
    DType.UINT32: "uint",
    DType.UINT64: "uint64",
    DType.FLOAT16: "ushort",
    DType.BFLOAT16: "ushort",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}


@dataclass(frozen=True)
class Dialect:
    """The defaults are C's. Every preamble gives meaning to `int`, `uint`, `uint2`, `uint4` and `float`."""

    preamble: str
    kernel: str  # What stands before a kernel's name, given its `threads`.
    function: str  # What stands before one of `functions`.
    types: Mapping[DType, str]
    item: str
    thread: str
    barriers: Mapping[Memory, str]
    words: str  # Makes a vector of `count` 32-bit words out of `items`.
    bitcasts: Mapping[tuple[DType, DType], str]  # Between floats and unsigned integers.
    functions: Mapping[str, str]  # Printed only where they are called. Each may call those before it.

    # For targets with warps and clusters.
    shuffle: str = ""  # The `value` of the lane whose number is this one's xor `distance`.
    tensor_map: str = ""  # The type of a parameter that describes a bulk copy's tensor.
    shared_barrier: str = ""  # Of a cluster, for shared memory alone.
    warp: str = ""  # The number of a thread's warp, in a form that the compiler knows all its threads to share.

    # For languages with pointers.
    qualifiers: Mapping[Memory, str] = field(default_factory=dict)
    restrict: str = ""
    shared: str = ""  # Declares `shared`, of at least `chunks` times 16 bytes.

    constant: str = "const {type} {name} = {value};"
    variable: str = "{type} {name} = {value};"
    array: str = "{type} {name}[{count}];"
    zeroed_array: str = "{type} {name}[{count}] = {{0}};"
    only_if: str = "if ({test}) {statement}"
    choice: str = "({test} ? {then} : {otherwise})"
    cast: str = "({type}){value}"
    shift_count: str = "{}"
    float_suffix: str = ""  # Of the float32 form of a function in math.h.
    saturated: str = ""  # Narrows an int64 to an index, in a language whose indices have only 32 bits.
    folds_strictly: bool = False  # An operation on literals must not overflow, or leave its domain.

    # What is not written as in C. A literal is given its `value`, and the `low` and `high` words of its bits.
    literals: Mapping[DType, str] = field(default_factory=dict)
    conversions: Mapping[tuple[DType, DType], str] = field(default_factory=dict)
    operations: Mapping[tuple[Op, DType], str] = field(default_factory=dict)


_EXTREMES = {
    f"{name}_{real}": f"{real} {name}_{real}({real} a, {real} b) {{ return a {order} b || a != a ? a : b; }}"
    for name, order in (("maximum", ">"), ("minimum", "<"))
    for real in ("float", "double")
}


def _since_sm80(header: str, instruction: str, before: str) -> str:
    result = header.split()[0]
    asm = f'{result} r; asm("{instruction}" : "={"f" if result == "float" else "r"}"(r) : "f"(a), "f"(b)); return r;'
    return f"{header}(float a, float b) {{\n#if __CUDA_ARCH__ >= 800\n  {asm}\n#else\n  return {before};\n#endif\n}}"


CUDA = Dialect(
    preamble="typedef unsigned char uchar;\ntypedef unsigned short ushort;\ntypedef unsigned int uint;\n"
    "typedef unsigned long long uint64;\nstruct __align__(64) TensorMap { char bytes[128]; };",
    kernel='extern "C" __global__ void __launch_bounds__({threads})',
    function="__device__ __forceinline__",
    types={**C_TYPES, DType.INT64: "long long"},
    qualifiers={Memory.GLOBAL: "", Memory.SHARED: "", Memory.CLUSTER: ""},
    restrict="__restrict__",
    shared="extern __shared__ __align__(1024) uint4 shared[];",
    item="blockIdx.x",
    thread="threadIdx.x",
    shuffle="__shfl_xor_sync(~0u, {value}, {distance})",
    tensor_map="const __grid_constant__ TensorMap",
    warp="__shfl_sync(~0u, threadIdx.x >> 5, 0)",
    barriers={
        Memory.SHARED: "__syncthreads();",
        Memory.GLOBAL: "__syncthreads();",
        Memory.CLUSTER: 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");',
    },
    shared_barrier='asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; '
    'barrier.cluster.wait;" ::: "memory");',
    words="make_uint{count}({items})",
    float_suffix="f",
    bitcasts={
        (DType.FLOAT32, DType.UINT32): "__float_as_uint({})",
        (DType.UINT32, DType.FLOAT32): "__uint_as_float({})",
        (DType.FLOAT64, DType.UINT64): "(uint64)__double_as_longlong({})",
        (DType.UINT64, DType.FLOAT64): "__longlong_as_double((long long){})",
    },
    # Two additions are four times as quick as the instruction that converts a narrow integer.
    conversions={
        (dtype, DType.FLOAT32): "(__int_as_float({} + 0x4b400000) - 12582912.0f)"
        for dtype in (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
    },
    functions={
        **_EXTREMES,
        "maximum_float": _since_sm80("float maximum_float", "max.NaN.f32 %0, %1, %2;", "a > b || a != a ? a : b"),
        "minimum_float": _since_sm80("float minimum_float", "min.NaN.f32 %0, %1, %2;", "a < b || a != a ? a : b"),
        "from_half": 'float from_half(ushort a) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r; }',
        "to_half": 'ushort to_half(float a) { ushort r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(a)); return r; }',
        "to_halves": _since_sm80(
            "uint to_halves", "cvt.rn.f16x2.f32 %0, %2, %1;", "to_half(a) | (uint)to_half(b) << 16"
        ),
        "rough_exp": "float rough_exp(float a, float scale) {\n"
        '  float r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a * (scale * 1.44269504f))); return r;\n}',
        "in_block": "void* in_block(void* own, int rank) {\n"
        '  void* r; asm("mapa.u64 %0, %1, %2;" : "=l"(r) : "l"(own), "r"(rank)); return r;\n}',
    },
)

OPENCL = Dialect(
    # Drivers print their compiler's warnings, such as of a constant condition, on the user's terminal.
    preamble='#pragma clang diagnostic ignored "-Weverything"\n'
    "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif\ntypedef ulong uint64;\n"
    # PoCL's optimiser gives wrong results for a loop of run-time length whose body branches by thread straight after a
    # barrier. An empty instruction in between prevents it.
    '#ifdef POCL_DEVICE_ADDRESS_BITS\n#define SETTLE __asm__ volatile("");\n#else\n#define SETTLE\n#endif',
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    function="static inline",
    types={**C_TYPES, DType.INT64: "long"},
    qualifiers={Memory.GLOBAL: "__global ", Memory.SHARED: "__local "},
    restrict="restrict",
    shared="__local uint4 shared[{chunks}];",
    item="get_group_id(0)",
    thread="get_local_id(0)",
    barriers={
        Memory.SHARED: "barrier(CLK_LOCAL_MEM_FENCE); SETTLE",
        Memory.GLOBAL: "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); SETTLE",
    },
    words="(uint{count})({items})",
    bitcasts={
        (DType.FLOAT32, DType.UINT32): "as_uint({})",
        (DType.UINT32, DType.FLOAT32): "as_float({})",
        (DType.FLOAT64, DType.UINT64): "as_ulong({})",
        (DType.UINT64, DType.FLOAT64): "as_double({})",
    },
    functions={
        **_EXTREMES,
        "from_half": "float from_half(ushort a) { return vload_half(0, (const __private half*)&a); }",
        "to_half": "ushort to_half(float a) { ushort r; vstore_half_rte(a, 0, (__private half*)&r); return r; }",
        "to_halves": "uint to_halves(float a, float b) { return to_half(a) | (uint)to_half(b) << 16; }",
    },
)
