"""The ways in which a user reaches kernsmith, each preparing a case from an empty database."""

from __future__ import annotations

import ctypes
import functools
import json
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import Job, Prepared, in_turn


def _target(job: Job) -> Any:
    import kernsmith as ks

    return ks.Target(job.target, threads=job.threads if job.target.startswith(("cpu", "llvm")) else None)


def _compiled(job: Job, module: Any) -> tuple[Any, Prepared]:
    """The executable, and what is to be said of it."""
    import kernsmith as ks

    target, precision = _target(job), job.case["precision"]
    with tempfile.TemporaryDirectory(dir=job.folder) as work_dir:
        started = time.perf_counter()
        if job.seconds:
            ks.tune(module, target, work_dir=work_dir, seconds=job.seconds, precision=precision)
        tuning_seconds = time.perf_counter() - started
        database = ks.Database(work_dir)
        executable = ks.compile(module, target, database=database, precision=precision)
        return executable, Prepared([], str(target), tuning_seconds, len(database.get_all_tuning_records()))


def _trials(work_dir: str | Path) -> int:
    import kernsmith as ks

    return len(ks.Database(work_dir).get_all_tuning_records())


def with_numpy(job: Job) -> Prepared:
    """On CUDA, the arguments are tensors on the device."""
    import kernsmith as ks

    executable, prepared = _compiled(job, ks.from_onnx(job.onnx, dims=job.dims))
    executables = [executable, *(ks.Executable(executable.plan) for _ in range(job.case["copies"] - 1))]
    given = job.inputs()
    inputs = [given[port.name] for port in executable.inputs]
    if job.on_cuda:
        import torch

        inputs = [torch.from_numpy(array).cuda() for array in inputs]
    return replace(prepared, calls=[functools.partial(in_turn(executables), *inputs)])


def _in_torch(job: Job) -> tuple[Any, tuple[Any, ...]]:
    """The case as a module, and its arguments."""
    import torch

    from benchmarks.cases import Case

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    function = Case(**job.case).torch_function(lambda weight: torch.nn.Parameter(weight, requires_grad=False))

    class Function(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return function(*inputs)

    module = function if isinstance(function, torch.nn.Module) else Function()
    return module, tuple(map(torch.from_numpy, job.inputs().values()))


def with_tensors(job: Job) -> Prepared:
    import kernsmith as ks

    module, inputs = _in_torch(job)
    executable, prepared = _compiled(job, ks.from_torch(module, inputs))
    return replace(prepared, calls=[functools.partial(executable, *inputs)])


def as_backend(job: Job) -> Prepared:
    """Its tuning time includes capturing and compiling the graph."""
    import torch

    module, inputs = _in_torch(job)
    torch.compiler.reset()
    with tempfile.TemporaryDirectory(dir=job.folder) as work_dir:
        options = {"target": _target(job), "work_dir": work_dir, "precision": job.case["precision"]}
        # A graph in pieces would leave some of the work to PyTorch.
        compiled = torch.compile(
            module, backend="kernsmith", fullgraph=True, dynamic=False, options=options | {"seconds": job.seconds}
        )
        started = time.perf_counter()
        (call := functools.partial(compiled, *inputs))()
        tuning_seconds = time.perf_counter() - started if job.seconds else 0
        return Prepared([call], str(options["target"]), tuning_seconds, _trials(work_dir))


def _command(*words: object) -> str:
    done = subprocess.run([sys.executable, "-m", "kernsmith", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-500:].strip())
    return done.stdout


def on_command_line(job: Job) -> Prepared:
    """The answer is `kernsmith run`'s, and the time is the one that `kernsmith bench` prints."""
    scratch = tempfile.TemporaryDirectory()
    folder, inputs = Path(scratch.name), []
    for name, array in job.inputs().items():
        np.save(folder / f"{name}.npy", array)
        inputs.append(f"--input={name}={folder / name}.npy")
    options = [f"--dim={name}={size}" for name, size in job.dims.items()]
    options += [f"--precision={job.case['precision']}"] if job.case["precision"] else []
    options += [f"--target={job.target}", f"--threads={job.threads}", f"--work-dir={folder / 'records'}"]
    (folder / "records").mkdir()
    verb, started = ["tune", f"--seconds={job.seconds}"] if job.seconds else ["compile"], time.perf_counter()
    _command(*verb, job.onnx, *options, "-o", folder / "model.ksx")
    tuning_seconds = time.perf_counter() - started if job.seconds else 0

    def answer() -> np.ndarray:
        _command("run", folder / "model.ksx", *inputs, "-o", folder / "outputs.npz")
        return next(iter(np.load(folder / "outputs.npz").values()))

    def one_round(seconds: float, keep_alive: Any = scratch) -> float:
        printed = _command("bench", folder / "model.ksx", *inputs, f"--seconds={seconds}", "--json")
        return json.loads(printed)["seconds"]["kernsmith"]

    return Prepared([answer], str(_target(job)), tuning_seconds, _trials(folder / "records"), one_round)


def as_library(job: Job) -> Prepared:
    """Called through ctypes, into outputs that the caller keeps, as a C program's are."""
    import kernsmith as ks

    executable, prepared = _compiled(job, ks.from_onnx(job.onnx, dims=job.dims))
    with tempfile.TemporaryDirectory(dir=job.folder) as folder:
        ks.export_library(executable, Path(folder) / "model.so")
        library = ctypes.CDLL(str(Path(folder) / "model.so"))
    given = job.inputs()
    inputs = [given[port.name] for port in executable.inputs]
    outputs = [np.empty(port.shape, port.dtype) for port in executable.outputs]
    tables = [(ctypes.c_void_p * len(arrays))(*(a.ctypes.data for a in arrays)) for arrays in (inputs, outputs)]
    handle = ctypes.c_void_p()
    if status := library.ks_model_create(ctypes.byref(handle), None):
        raise RuntimeError(f"the library was not created: status {status}")
    run = functools.partial(library.ks_model_run, handle, None, *tables)

    def call(keep_alive: Any = inputs) -> np.ndarray:
        if status := run():
            raise RuntimeError(f"the library failed: status {status}")
        return outputs[0]

    weakref.finalize(call, library.ks_model_destroy, handle)
    return replace(prepared, calls=[call])


INTERFACES: dict[str, Callable[[Job], Prepared]] = {
    "numpy": with_numpy,
    "tensors": with_tensors,
    "torch.compile": as_backend,
    "command-line": on_command_line,
    "library": as_library,
}
