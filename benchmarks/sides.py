"""How each side of a comparison prepares a case, in its own best set-up.

Each runs in its own process, MetaSchedule's in another interpreter, so a side imports only what it needs.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.interfaces import INTERFACES
from benchmarks.jobs import Job, Prepared, in_turn

UNTUNED = "untuned"  # A side that is kernsmith's own, and so no peer.
OURS = {"kernsmith", UNTUNED}


def prepare_kernsmith(job: Job) -> Prepared:
    return INTERFACES[job.case["interface"]](job)


def prepare_onnxruntime(job: Job) -> Prepared:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    for name, size in job.dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(job.onnx, options, providers=["CPUExecutionProvider"])
    inputs = job.inputs()
    return Prepared([lambda: session.run(None, inputs)[0]], onnxruntime.__version__)


def prepare_openvino(job: Job) -> Prepared:
    import importlib.util

    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("run `pip uninstall openvino-telemetry` first: it reports usage over the network")
    import openvino

    core, inputs = openvino.Core(), job.inputs()
    model = core.read_model(job.onnx)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    # Left alone, it computes in bfloat16 where the processor can.
    hint = {None: "f32", "bfloat16": "bf16"}[job.case["precision"]]
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": job.threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return Prepared([lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]], openvino.__version__)


def prepare_pytorch(job: Job, compiled: bool = False) -> Prepared:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from benchmarks.cases import Case

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    case, device = Case(**job.case), "cuda" if job.on_cuda else "cpu"
    inputs = [torch.from_numpy(array).to(device) for array in job.inputs().values()]

    def function_with(convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
        function = in_turn([case.torch_function(convert) for _ in range(case.copies)])
        return torch.compile(function, mode="max-autotune-no-cudagraphs") if compiled else function

    plain = functools.partial(function_with(lambda weight: weight.to(device)), *inputs)
    calls: list[Callable[[], Any]] = [plain]

    def channels_last(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, memory_format=torch.channels_last) if tensor.dim() == 4 else tensor.to(device)

    def attention_on(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return plain()

    if case.has_layouts:
        function = function_with(channels_last)
        if not job.on_cuda:
            calls.append(lambda: function(*inputs).contiguous())
        elif case.parameters.get("channels_last"):
            calls.append(functools.partial(function, *inputs))
        else:  # cuDNN may have its favourite layout for nothing.
            calls.append(functools.partial(function, *map(channels_last, inputs)))
    if case.kind == "attention" and job.on_cuda:
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with contextlib.suppress(RuntimeError):  # Not every back end takes every type and shape.
                attention_on(backend)
                calls.append(functools.partial(attention_on, backend))
    return Prepared(calls, torch.__version__)


def prepare_metaschedule(job: Job) -> Prepared:
    import os

    os.environ["TVM_NUM_THREADS"] = str(job.threads)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir.meta_schedule import builder, relax_integration

    # Each builder process first imports TVM's tensor intrinsics, which alone can outlast the default limit of 30 s.
    builder.LocalBuilder = functools.partial(builder.LocalBuilder, timeout_sec=75)

    inputs = job.inputs()
    target = tvm.target.Target(
        {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": job.threads}
    )
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    module = from_onnx(onnx.load(job.onnx), shape_dict=shapes, keep_params_in_input=True)
    module, parameters = relax.frontend.detach_params(module)
    weights = parameters.get("main", [])
    with target:
        fused = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))
    tasks = len(relax_integration.extract_tasks(fused, target))
    work_dir = Path(job.tvm_work_dir or job.folder) / job.case["name"]
    note = work_dir / "seconds"
    work_dir.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    module = relax.get_pipeline(
        "static_shape_tuning",
        total_trials=0 if note.exists() else job.trials * tasks,
        max_trials_per_task=job.trials,
        target=target,
        work_dir=str(work_dir),
        cpu_weight_prepack=bool(weights),
    )(module)
    if not note.exists():
        note.write_text(str(time.perf_counter() - started))
    tuning_seconds = float(note.read_text())
    # It carries on in silence when every trial fails, and its unscheduled code would be no fair peer.
    scheduled = sum(any(key.endswith("is_scheduled") for key in f.attrs.keys()) for f in module.functions.values())
    if job.trials and not scheduled:
        raise RuntimeError("MetaSchedule found no schedule that ran: give it more trials")
    machine = relax.VirtualMachine(tvm.compile(module, target=target), tvm.cpu())
    if weights:
        weights = machine["main_transform_params"](weights)
    arguments = [*map(tvm.runtime.tensor, inputs.values()), *weights]
    trials = len((work_dir / "database_tuning_record.json").read_text().splitlines())
    return Prepared([functools.partial(machine["main"], *arguments)], tvm.__version__, tuning_seconds, trials)


SIDES = {
    "kernsmith": prepare_kernsmith,
    UNTUNED: lambda job: prepare_kernsmith(replace(job, seconds=0)),
    "onnxruntime": prepare_onnxruntime,
    "openvino": prepare_openvino,
    "pytorch": prepare_pytorch,
    "torch.compile": functools.partial(prepare_pytorch, compiled=True),
    "metaschedule": prepare_metaschedule,
}
