"""The differential fuzzer: random graphs, sizes, types and schedules, against the reference evaluator.

    python tests/fuzz.py 0:20000
    python tests/fuzz.py 0:500 --target oclgrind

A case depends only on its seed and the target. Cases run in a child process, which is replaced when one kills it.
"""

import argparse
import faulthandler
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from random_graphs import MOST_ELEMENTS, module_of, random_graph, scope_of
from random_modules import random_decisions, random_values
from random_traces import random_gpu_space, random_space

import kernsmith as ks
from kernsmith.graph import assemble, partition
from kernsmith.graph.rewriting import rewritten
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Op, Rewriter, apply
from kernsmith.ir.reference import evaluate, fold
from kernsmith.ir.size import dims_of, value_of
from kernsmith.lower.elementary import POLYNOMIALS
from kernsmith.spaces import default_space
from kernsmith.targets.hardware import Cpu
from kernsmith.tune.measuring.inputs import all_expressions

CPU_SECONDS = 120  # For one case. Not wall time, so that a busy machine makes no case fail.
LONGEST_SOURCE = 100_000  # A random trace can unroll more than a GPU's driver compiles in minutes.
# Its optimiser makes switches on two-bit integers, which its interpreter gets wrong.
OCLGRIND = ["oclgrind", "--data-races", "--uniform-writes", "--build-options", "-cl-opt-disable"]
PROBES = 24
JOLTS = {DType.BFLOAT16: 1e-2, DType.FLOAT16: 2e-3, DType.FLOAT32: 1e-5, DType.FLOAT64: 1e-12}
FUNCTION_ERROR = 1e-6 / 3  # Three times a jolt's effect is allowed, and the manual promises 1e-6.
LARGEST = {DType.FLOAT16: 6e4, DType.FLOAT64: 1e300}


class InconclusiveError(Exception):
    """The device cannot run the case, or the results differ where a tensor on the way is too large for its type."""


class Case:
    """A graph, with the way in which it is compiled and called."""

    def __init__(self, seed, backend):
        draw = random.Random(f"case {seed}")
        self.seed, self.backend = seed, backend
        # Oclgrind interprets, so it gets small tensors.
        self.lines, self.outputs = random_graph(seed, MOST_ELEMENTS // (10 if backend == "oclgrind" else 1))
        self.target = random_target(draw, backend)
        self.precision = draw.choice([None] * 12 + ["bfloat16", "float16"])
        self.scheduling = draw.choice(["default", "point", "point", "point", "trace"])
        # Attention may skip a masked value of NaN, which the reference multiplies by zero.
        self.with_nan = draw.random() < 0.1 and "attention" not in "".join(self.lines)
        self.traces = []

    def __str__(self):
        settings = f"{self.target}, precision={self.precision}, {self.scheduling} schedules"
        traces = (f"# Task {name!r}:\n{trace}" for name, trace in self.traces)
        return "\n".join([f"# {settings}", *self.lines, f"outputs = [{', '.join(self.outputs)}]", *traces])

    def run(self):
        scope = scope_of(self.lines)
        module = module_of(scope["draw"], [scope[name] for name in self.outputs])
        types = {part.dtype for part in (*module.inputs, *module.outputs, *all_expressions(module))}
        if DType.FLOAT64 in types and not getattr(self.target.hardware, "float64", True):
            raise InconclusiveError
        # Oclgrind sees a stray read only in a buffer with no margins, and margins keep the temporaries apart.
        executable = ks.Executable(self._plan(module), guarded=self.backend != "oclgrind" or self.seed % 2 == 0)
        if self.backend != "cpu" and any(len(kernel.source) > LONGEST_SOURCE for kernel in executable.kernels):
            raise InconclusiveError
        jolt = max(JOLTS.get(dtype, 0) for dtype in {DType.FLOAT64, DType(self.precision or "bool"), *types})
        spreads_nan = any("winograd" in str(trace) for _, trace in self.traces)
        random = np.random.default_rng(self.seed)
        dims = dims_of(*(extent for tensor in module.inputs for extent in tensor.shape))
        tensors = [*module.inputs, *(tensor for node in module.nodes for tensor in node.outputs)]
        for call in range(3 if dims else 1):
            sizes = {dim: int(random.integers(dim.min, dim.max + 1)) if call else dim.max for dim in dims}
            if any(value_of(n, sizes) < 0 for tensor in tensors for n in tensor.shape):
                continue  # A window is longer than its axis at these sizes, and the call is refused.
            arrays = {x: random_values(random, [value_of(n, sizes) for n in x.shape], x.dtype) for x in module.inputs}
            for tensor, array in arrays.items():
                if self.with_nan and not spreads_nan and tensor.dtype.is_float and array.size:
                    array.flat[random.integers(array.size)] = np.nan
            results = executable(*arrays.values())
            results = results if len(module.outputs) > 1 else [results]
            compare(module, {**arrays, **module.constants}, sizes, results, jolt, self.precision)

    def _plan(self, module):
        model, programs, self.traces = partition(module, self.target, self.precision), {}, []
        for number, task in enumerate(model.tasks):
            decide = random_decisions([self.seed, number]) if self.scheduling == "point" else None
            schedule = ks.Schedule(task, self.target, decide)
            if self.scheduling != "trace":
                default_space(schedule)
            elif isinstance(self.target.hardware, Cpu):
                random_space([self.seed, number], steps=6)(schedule)
            else:
                random_gpu_space([self.seed, number])(schedule)
            self.traces.append((task.name, schedule.trace))
            programs[task] = schedule.program, "tuned"
        return assemble(model, self.target, programs)

    def shorten(self):
        """Drop the last tensors for as long as the case still fails."""
        lines, outputs = self.lines, self.outputs
        for count in range(1, len(lines)):
            self.lines, self.outputs = lines[: count + 1], [f"t{count - 1}"]
            if outcome_of(self)[0] == "failed":
                return
        self.lines, self.outputs = lines, outputs


def random_target(draw, backend):
    if backend == "cpu":
        target = ks.Target("cpu", threads=draw.choice([1, 2, 3]), l2_bytes=draw.choice([1 << 15, 1 << 20]))
        # Any processor runs any width: LLVM splits the vectors that are wider than its own.
        width, registers = draw.choice([(16, 16), (64, 32), *[(target.hardware.vector_bytes, 16)] * 2])
        target.hardware = replace(target.hardware, vector_bytes=width, vector_registers=registers)
        return target
    if backend == "oclgrind":
        return ks.Target("opencl", max_threads=draw.choice([64, 256]), processors=draw.choice([1, 4, 40]))
    return ks.Target(backend)


def compare(module, arrays, sizes, results, jolt, precision):
    """Every element must be the reference's, but for what rounding, or jolting all inexact values, moves it by."""
    expected = evaluate(module.nodes, arrays, module.outputs, sizes)
    allowed = [np.zeros(want.shape) for want in expected]
    for probe in range(PROBES):
        faults = list(map(difference, results, expected, allowed, [jolt] * len(results)))
        if not any(faults):
            return
        if probe:
            moved = evaluate_jolted(module, arrays, sizes, jolt, precision, np.random.default_rng(probe))
        else:
            moved = fold(module.nodes, arrays, module.outputs, sizes)
        for most, before, after in zip(allowed, expected, moved, strict=True):
            np.fmax(most, 3 * gaps(before, after), out=most)
    raise AssertionError(f"at sizes {sizes}: " + "; ".join(f"output {n} {f}" for n, f in enumerate(faults) if f))


def gaps(first, second):
    with np.errstate(invalid="ignore"):
        gap = np.abs(first.astype(np.float64) - second.astype(np.float64))
    same = (first == second) | ((first != first) & (second != second))
    # Integers beyond 2**53 can differ with no gap between them as floats.
    return np.where(same, 0, np.where(gap > 0, gap, np.inf))


def difference(got, want, allowed, jolt):
    if got.shape != want.shape:
        return f"has shape {got.shape}, not {want.shape}"
    if want.dtype.kind == "f":
        # A sum of infinite products is NaN or infinite, as its factors are grouped.
        got = np.where(np.isinf(got) & np.isnan(want), np.nan, got.astype(np.float64))
        allowed = allowed + jolt * (magnitudes(want) + usual(want) + 1e-2)
    if not (wrong := gaps(got, want) > allowed).any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"is {got[first]} at {first}, not {want[first]} ({wrong.sum()} of {wrong.size} elements are wrong)"


def magnitudes(array):
    return np.nan_to_num(np.abs(array), posinf=0)


def usual(array):
    return magnitudes(array).mean() if array.size else 0.0


def evaluate_jolted(module, arrays, sizes, jolt, precision, random):
    def jolted(tensor, array):
        if not tensor.dtype.is_float:
            return array
        array = array.astype(np.float64)
        narrowest = DType(precision) if precision and tensor.dtype is DType.FLOAT32 else tensor.dtype
        if magnitudes(array).max(initial=0) > LARGEST.get(narrowest, 1e38):
            raise InconclusiveError
        is_exact = array == array.astype(DType.FLOAT32.numpy if narrowest.bytes > 4 else narrowest.numpy)
        noise = jolt * (magnitudes(array) + usual(array)) * random.uniform(-1, 1, array.shape)
        return np.where(is_exact, array, array + noise)

    def approximated(part):
        """A function's own error counts too, since the rest of its stage may cancel all else: 1 + erf(x) for one."""
        if isinstance(part, Apply) and part.op in POLYNOMIALS.keys() - {Op.REM} and part.dtype is DType.FLOAT32:
            return apply(Op.MUL, part, Const(1 + FUNCTION_ERROR * random.uniform(-1, 1), part.dtype))
        return part

    known = {tensor: jolted(tensor, array) for tensor, array in arrays.items()}
    for node in module.nodes:
        values = evaluate([rewritten(node, Rewriter(approximated))], known, node.outputs, sizes)
        known |= {tensor: jolted(tensor, array) for tensor, array in zip(node.outputs, values, strict=True)}
    return [known[tensor] for tensor in module.outputs]


def outcome_of(case):
    """The outcome, and for a failure the reason."""
    log = Path(os.environ.get("OCLGRIND_LOG", os.devnull))
    logged = log.stat().st_size
    try:
        case.run()
        assert log.stat().st_size == logged, f"Oclgrind reports: {log.read_bytes()[logged:][:800].decode()}"
    except InconclusiveError:
        return "inconclusive", ""
    except Exception:
        return "failed", traceback.format_exc(-4)
    return "right", ""


def work(seeds, backend):
    """Writes a line when a case starts, and another when it ends."""
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps([seed, "started", ""]), flush=True)
        try:
            case = Case(seed, backend)
        except Exception:
            print(json.dumps([seed, "failed", traceback.format_exc(-4)]), flush=True)
            continue
        print(json.dumps([seed, "started", str(case)]), flush=True)
        if (outcome := outcome_of(case)[0]) == "failed":
            case.shorten()
        reason = outcome_of(case)[1] if outcome == "failed" else ""
        print(json.dumps([seed, outcome, f"{case}\n{reason}"]), flush=True)


def outcomes(seeds, backend):
    """Each seed with its outcome and its report."""
    while seeds:
        command = [sys.executable, __file__, f"{seeds.start}:{seeds.stop}", "--target", backend, "--child"]
        seed, outcome, report = seeds.start, "started", ""
        with tempfile.TemporaryDirectory() as cache, tempfile.NamedTemporaryFile() as log:
            # The idle threads of the reference's BLAS would spin.
            variables = os.environ | {"KERNSMITH_CACHE": cache, "OPENBLAS_NUM_THREADS": "1"}
            if backend == "oclgrind":
                command = [*OCLGRIND, "--log", log.name, *command]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as child:
                for seed, outcome, report in map(json.loads, child.stdout):
                    if outcome != "started":
                        yield seed, outcome, report
        if outcome == "started":
            yield seed, "failed", f"{report}\nThe process ended with status {child.returncode}\n"
        seeds = range(seed + 1, seeds.stop)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", help="FIRST:END, or one seed")
    parser.add_argument("--target", default="cpu", help="a target with a local device, or oclgrind")
    parser.add_argument("--child", action="store_true", help="run the cases in this process, as for a debugger")
    options = parser.parse_args()
    first, _, end = options.seeds.partition(":")
    seeds = range(int(first), int(end or int(first) + 1))
    if options.child:
        return work(seeds, options.target)
    counts = Counter()
    for seed, outcome, report in outcomes(seeds, options.target):
        counts[outcome] += 1
        if outcome == "failed":
            print(f"\n== python tests/fuzz.py {seed} --target '{options.target}'\n{report}", flush=True)
        if counts.total() % 100 == 0 or seed == seeds[-1]:
            print(f"{options.target}, up to seed {seed}: {dict(counts)}", flush=True)
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
