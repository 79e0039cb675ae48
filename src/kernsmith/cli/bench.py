"""`kernsmith bench`."""

from __future__ import annotations

import functools
import math
from enum import StrEnum
from typing import Annotated, Any

import typer

import kernsmith as ks
from kernsmith.cli import options
from kernsmith.cli.arrays import read_inputs
from kernsmith.cli.output import note, say, say_json, say_table
from kernsmith.ir.errors import Error
from kernsmith.targets.hardware import Cpu
from kernsmith.targets.local_cpu import usable_threads
from kernsmith.tune.wording import microseconds, speedup


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"


def bench(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=f"{options.SOURCES} Or a saved .ksx file.")],
    against: Annotated[Peer | None, typer.Option(help="Also time this library, and compare the answers.")] = None,
    onnx: Annotated[str | None, typer.Option(help="The model for --against, if SOURCE is no ONNX file.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Also print each kernel's time.")] = False,
    seconds: Annotated[float, typer.Option(help="How long to time each side for.")] = 1,
    input: options.Inputs = None,
    target: options.TargetSpec = None,
    threads: options.Threads = None,
    device: options.Device = None,
    precision: options.Precision = None,
    work_dir: options.WorkDir = None,
    dim: options.Dims = None,
    dtype: options.ElementType = None,
    json: options.Json = False,
) -> None:
    """Time a model with the database's best schedules. Inputs that are not given are made up."""
    from kernsmith.api import benchmarking
    from kernsmith.frontends.sources import source_file

    if not 0 <= seconds < math.inf:
        raise Error(f"--seconds must be zero or more, not {seconds}")
    if against is not None and not (onnx or source).lower().endswith(".onnx"):
        raise Error(f"--against needs an ONNX model, and {onnx or source} is none: name one with --onnx")
    if source.endswith(".ksx"):
        if target or precision or work_dir or dtype:
            raise Error(f"{source} is already compiled: leave out --target, --precision, --work-dir and --dtype")
        executable, sizes = ks.load(source, threads=threads, device=device), options.parsed_dims(dim)
    else:
        if device is not None:
            raise Error("--device is for a .ksx file: with a SOURCE, write --target 'cuda -device=1'")
        hardware, module = options.target_of(target, threads), options.module_of(source, dim, dtype)
        note(f"Compiling {source} for {hardware}")
        executable, sizes = ks.compile(module, hardware, database=work_dir, precision=precision), {}

    inputs = benchmarking.example_inputs(executable, read_inputs(executable.inputs, input), sizes)
    on_cpu = isinstance(executable.plan.hardware, Cpu)
    calls: list[Any] = [functools.partial(executable, *inputs)]
    result: dict[str, Any] = {"inputs": {p.name: a.shape for p, a in zip(executable.inputs, inputs, strict=True)}}
    if against is not None:
        peer_threads = executable.threads if on_cpu else usable_threads()
        calls.append(benchmarking.onnxruntime_call(source_file(onnx or source), executable, inputs, peer_threads))
        difference = benchmarking.relative_difference(calls[0](), calls[1]())
        if math.isinf(difference):
            raise Error(f"kernsmith and {against} differ in which outputs are finite: try real inputs, with --input")
        result["relative_difference"] = difference
    result["seconds"] = dict(zip(("kernsmith", against), benchmarking.median_seconds(calls, seconds), strict=False))
    if not on_cpu:
        result["device_seconds"] = benchmarking.device_seconds(executable, inputs, seconds)
    if profile:
        times = zip(executable.kernels, executable.profile(*inputs), strict=True)
        result["kernels"] = [{"name": k.name, "origin": k.origin, "seconds": time.seconds} for k, time in times]
    if json:
        say_json(result)
    else:
        _say_result(result, against)


def _say_result(result: dict[str, Any], against: Peer | None) -> None:
    if "kernels" in result:
        kernels = sorted(result["kernels"], key=lambda kernel: -kernel["seconds"])
        total = sum(kernel["seconds"] for kernel in kernels) or 1
        rows = [[k["name"], k["origin"], microseconds(k["seconds"]), f"{k['seconds'] / total:.1%}"] for k in kernels]
        say_table(["Kernel", "Origin", ">Time us", ">Share"], rows)
        say("")
    times = result["seconds"]
    rows = [[name, microseconds(seconds)] for name, seconds in times.items()]
    if "device_seconds" in result:
        rows.insert(1, ["kernsmith, without copies", microseconds(result["device_seconds"])])
    say_table(["Call", ">Median us"], rows)
    if against is not None:
        ratio = speedup(times[against], times["kernsmith"])
        say(f"{ratio} the speed of {against} on the CPU; relative difference {result['relative_difference']:.1e}")
