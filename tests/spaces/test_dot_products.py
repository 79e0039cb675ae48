"""Dot-product instructions give the sums that they stand for.

An x86 instruction that this processor may lack runs as a definition written from Intel's manual.
"""

import dataclasses
import re

import numpy as np
import pytest
import torch
from emulation import ARM, emulating
from evaluating import normal
from quantised_modules import assert_is_the_product, narrow_product
from random_modules import compiled_with, random_decisions

import kernsmith as ks
from kernsmith.build import assembly
from kernsmith.spaces import default_schedule, default_space
from kernsmith.targets.llvm import compile_llvm

# The types of the operands and of the sum, how each operand is widened, and the terms in a lane.
MEANINGS = {
    "vpdpbusd": ("i8", "i32", "zext", "sext", 4),
    "vpdpwssd": ("i16", "i32", "sext", "sext", 2),
    "dpbf16ps": ("bfloat", "float", "fpext", "fpext", 2),
}


def defined(declaration):
    name, lanes = declaration[1], int(declaration[2]) // 32
    narrow, wide, first, second, terms = MEANINGS[name]
    total, operand, products = f"<{lanes} x {wide}>", f"<{lanes * terms} x {narrow}>", f"<{lanes * terms} x {wide}>"
    kind = "f" * (wide == "float")
    lines = [
        f"define internal {total} @{name}({total} %sum0, {operand} %a, {operand} %b) #0 {{",
        f"%x = {first} {operand} %a to {products}",
        f"%y = {second} {operand} %b to {products}",
        f"%p = {kind}mul {products} %x, %y",
    ]
    for n in range(terms):
        picks = ", ".join(f"i32 {lane * terms + n}" for lane in range(lanes))
        lines.append(f"%term{n} = shufflevector {products} %p, {products} poison, <{lanes} x i32> <{picks}>")
        lines.append(f"%sum{n + 1} = {kind}add {total} %sum{n}, %term{n}")
    return "\n".join([*lines, f"ret {total} %sum{terms}", "}"])


def runnable(executable):
    """With the instructions that this processor lacks written out."""
    host, intrinsic = ks.Target("cpu").hardware, rf"@llvm\.x86\.\w+\.({'|'.join(MEANINGS)})\.(\d+)"
    if executable.plan.hardware.features <= host.features:
        return executable

    def rebuilt(kernel):
        text = re.sub(intrinsic, r"@\1", re.sub(rf"declare .*{intrinsic}.*", defined, kernel.source))
        return dataclasses.replace(kernel, code=compile_llvm(text, host))

    kernels = tuple(map(rebuilt, executable.plan.kernels))
    return ks.Executable(dataclasses.replace(executable.plan, hardware=host, kernels=kernels))


def instructions(traces):
    return {decision.value for trace in traces for decision in trace.decisions if decision.name == "instruction"}


def keeping_the_instruction(seed):
    decide = random_decisions(seed)
    return lambda name, options: options[0] if name in ("instruction", "columns", "winograd") else decide(name, options)


CASES = [
    ("znver4", "uint8", "int8", "vpdpbusd"),
    ("alderlake", "int8", "uint8", "vpdpbusd"),
    ("znver4", "int16", "int8", "vpdpwssd"),
    ("znver4", "bfloat16", "bfloat16", "vdpbf16ps"),
    ("nehalem", "uint8", "int8", "vpmaddwd"),
    ("nehalem", "int8", "int16", "vpmaddwd"),
]


@pytest.mark.parametrize(("processor", "left", "right", "instruction"), CASES)
def test_products_of_narrow_types_are_right_at_any_point_of_the_space(processor, left, right, instruction):
    target, used = ks.Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={processor} --num-cores=2"), set()
    for seed in range(6):
        module, arrays, expected = narrow_product(seed + 8 * len(left + right), left, right)
        executable, traces = compiled_with(module, target, default_space, keeping_the_instruction(seed))
        assert_is_the_product(runnable(executable)(*arrays), expected)
        used |= instructions(traces)
    assert used == {instruction}


@pytest.mark.parametrize(
    ("features", "left", "right", "instruction"),
    [
        ("+dotprod", "uint8", "int8", "sdot"),
        ("+i8mm", "int8", "uint8", "usdot"),
        ("+bf16", "bfloat16", "bfloat16", "bfdot"),
        ("+fp16fml", "float16", "float16", "fmlal"),
    ],
)
def test_they_are_right_on_aarch64(features, left, right, instruction):
    target, used = ks.Target(f"{ARM} -mattr={features}"), set()
    for seed in range(5):
        module, arrays, expected = narrow_product(seed, left, right)
        executable, traces = compiled_with(module, target, default_space, keeping_the_instruction(seed))
        with emulating():
            assert_is_the_product(ks.Executable(executable.plan, guarded=True)(*arrays), expected)
        used |= instructions(traces)
    assert used == {instruction}


@pytest.mark.parametrize("seed", range(12))
def test_quantised_products_are_right_on_this_processor_and_stay_inside_their_buffers(seed):
    module, arrays, expected = narrow_product(seed, *[("uint8", "int8"), ("int8", "uint8"), ("int8", "int8")][seed % 3])
    assert_is_the_product(ks.Executable(ks.compile(module).plan, guarded=True)(*arrays), expected)


def test_precision_puts_a_float32_model_on_the_bfloat16_instruction():
    image, first, second = normal(1, 3, 21, 21), normal(40, 3, 5, 5), normal(24, 40, 1, 1)
    x = ks.placeholder(image.shape, name="x")
    y = ks.ops.conv(ks.ops.relu(ks.ops.conv(x, ks.constant(first), None, 2, 2)), ks.constant(second))
    executable = ks.compile(ks.function([x], [y]), "llvm -mtriple=x86_64-linux-gnu -mcpu=znver4", precision="bfloat16")
    assert sum("dpbf16ps" in kernel.source for kernel in executable.kernels) == 2
    image, first, second = (torch.from_numpy(array).bfloat16().double() for array in (image, first, second))
    expected = torch.conv2d(torch.conv2d(image, first, None, 2, 2).relu().bfloat16().double(), second).numpy()
    assert np.linalg.norm(runnable(executable)(image.float().numpy()) - expected) < 1e-4 * np.linalg.norm(expected)


def linear_layer(left, right):
    x, w = ks.placeholder((64, 256), left, name="x"), ks.placeholder((96, 256), right, name="w")
    y = ks.ops.matmul(x, w, transpose_b=True, dtype="float32" if "float" in left else "int32")
    return ks.function([x, w], [y], params={w: np.ones((96, 256), w.dtype.numpy)})


@pytest.mark.parametrize(
    ("processor", "left", "right", "instruction"),
    [
        *CASES[:4],
        ("haswell", "uint8", "int8", "vpmaddwd"),
        ("skylake-avx512", "uint8", "int8", "vpmaddwd"),
        ("cortex-a76", "uint8", "int8", "sdot"),
        ("neoverse-v1", "bfloat16", "bfloat16", "bfdot"),
        ("apple-m1", "float16", "float16", "fmlal"),
    ],
)
def test_the_default_loop_has_the_instruction_and_spills_nothing(processor, left, right, instruction):
    triple = "x86_64-linux-gnu" if instruction.startswith("v") else "aarch64-linux-gnu"
    target = ks.Target(f"llvm -mtriple={triple} -mcpu={processor}")
    task = max(ks.extract_tasks(linear_layer(left, right), target), key=lambda task: task.flops)
    blocks = re.split(r"\n\.LBB\w+:", assembly(default_schedule(task, target).program, target))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbn?z)\s", max(blocks, key=lambda block: block.count(instruction)))[0]
    assert loop.count(instruction) >= 12
    assert not re.search(r"%rsp|\[sp", loop)


def test_an_instruction_is_refused_where_its_terms_lie_apart():
    schedule = ks.Schedule(linear_layer("uint8", "int8"))
    rows, columns, depth = schedule.loops("matmul")
    (tiles, lanes), (terms, steps) = schedule.split(columns, 8), schedule.split(depth, 64)
    schedule.reorder(rows, tiles, steps, terms, lanes)
    with pytest.raises(ks.ScheduleError, match="x must hold its terms side by side"):
        schedule.use_atom("matmul", "vpdpbusd")
    with pytest.raises(ks.ScheduleError, match="must sum products of a bfloat16 and a bfloat16"):
        schedule.use_atom("matmul", "vdpbf16ps")
