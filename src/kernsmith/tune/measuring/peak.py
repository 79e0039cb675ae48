"""Measures a processor's arithmetic peak, with a kernel that does nothing but multiply and add in registers."""

from __future__ import annotations

from kernsmith.ir.artifact import Launch
from kernsmith.runtime.plan import CompiledKernel, Plan, Step
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.llvm import compile_llvm
from kernsmith.tune.measuring.stopwatch import Loader

_STEPS = 1 << 17
_SAMPLES = 24


def peak_flops(cpu: Cpu, load: Loader) -> float:
    """Float32 operations in a second, on all of the target's threads."""
    lanes = cpu.vector_bytes // 4
    vector = f"<{lanes} x float>"
    chains = range(3 * cpu.vector_registers // 4)  # Enough to hide the latency of all units, with none spilt.
    multiply_add = f"@llvm.fmuladd.v{lanes}f32"
    lines = [
        f"declare {vector} {multiply_add}({vector}, {vector}, {vector})",
        "define void @peak(ptr %buffers, ptr %sizes, ptr %scratch, i64 %begin, i64 %end) {",
        "entry:",
        "  %items = sub i64 %end, %begin",
        f"  %steps = mul i64 %items, {_STEPS}",
        f"  store volatile {vector} splat (float 0.5), ptr %scratch",
        f"  %x = load volatile {vector}, ptr %scratch",
        *(f"  %start{n} = load volatile {vector}, ptr %scratch" for n in chains),
        "  br label %loop",
        "loop:",
        "  %step = phi i64 [0, %entry], [%next, %loop]",
        *(f"  %old{n} = phi {vector} [%start{n}, %entry], [%new{n}, %loop]" for n in chains),
        *(f"  %new{n} = call {vector} {multiply_add}({vector} %x, {vector} %old{n}, {vector} %x)" for n in chains),
        "  %next = add i64 %step, 1",
        "  %more = icmp ult i64 %next, %steps",
        "  br i1 %more, label %loop, label %done",
        "done:",
        *(f"  store volatile {vector} %new{n}, ptr %scratch" for n in chains),
        "  ret void",
        "}",
    ]
    text = "\n".join(lines)
    kernel = CompiledKernel("peak", "default", text, compile_llvm(text, cpu))
    step = Step(0, Launch("peak", (), (), cpu.threads, shared_bytes=cpu.vector_bytes), ())
    timer = load(Plan(cpu, (), (), (), (), (kernel,), (step,)), ())
    return 2 * lanes * len(chains) * _STEPS * cpu.threads / min(timer.seconds(1) for _ in range(_SAMPLES))
