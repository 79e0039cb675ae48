"""The back end of `torch.compile(model, backend="kernsmith")`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernsmith.api.compiling import compile
from kernsmith.frontends.torch.exporting import exported
from kernsmith.frontends.torch.programs import translated
from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable
from kernsmith.targets import Target

_OPTIONS = ("seconds", "work_dir", "precision", "target")


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> _Compiled:
    """`options` may hold `seconds` to tune each graph for, and `work_dir`, `precision` and `target`."""
    if unknown := set(options or ()).difference(_OPTIONS):
        raise Error(f"the kernsmith back end has no option {min(unknown)!r}: it has {', '.join(_OPTIONS)}")
    return _Compiled(graph, options or {})


class _Compiled:
    """One captured graph, compiled for each set of shapes that it meets.

    Weights arrive as arguments and stay arguments: PyTorch cannot tell of every change to one, so a packed copy could
    go stale unnoticed.
    """

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._variants: dict[tuple[Any, ...], tuple[Executable, list[Any]]] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> list[Any]:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise Error("kernsmith computes no gradients: call the model inside `with torch.no_grad():`")
        key = tuple((a.shape, a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in args)
        with self._lock:
            if key not in self._variants:
                self._variants[key] = self._compiled(args, {tensor.device.type for tensor in tensors})
        executable, listed = self._variants[key]
        results = executable(*(tensor.detach() for tensor in tensors))
        computed = map(torch.as_tensor, results if isinstance(results, tuple) else (results,))
        return [next(computed) if isinstance(item, torch.fx.Node) else item for item in listed]

    def _compiled(self, args: tuple[Any, ...], devices: set[str]) -> tuple[Executable, list[Any]]:
        """The executable, and the graph's results, in which a node stands for each tensor."""
        if len(devices) > 1 or not devices <= {"cpu", "cuda"}:
            raise Error(f"the arguments lie on {' and '.join(sorted(devices))}: keep them all on the CPU or on CUDA")
        program = exported(self._graph, args, {}, {})
        module = translated(program, {}, {})
        target = Target.of(self._options.get("target", min(devices, default="cpu")))
        work_dir, precision = self._options.get("work_dir"), self._options.get("precision")
        if self._options.get("seconds"):
            from kernsmith.tune.entry import tune

            tune(module, target, work_dir=work_dir, seconds=self._options["seconds"], precision=precision)
        listed: Any = program.graph.output_node().args[0]
        return compile(module, target, work_dir, precision), list(listed)
