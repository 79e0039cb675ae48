"""The back end of `torch.compile(model, backend="kernsmith")`."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernsmith import lang
from kernsmith.api.compiling import compile
from kernsmith.api.torch_graphs import Signature, Traced, Views
from kernsmith.api.torch_weights import Watch, can_watch, is_weight, needs_copy, worth_packing
from kernsmith.frontends.torch.programs import array_of
from kernsmith.ir.errors import Error
from kernsmith.runtime import Executable
from kernsmith.runtime.arguments import to_torch
from kernsmith.targets import Target

logger = logging.getLogger("kernsmith")

_OPTIONS = ("seconds", "work_dir", "precision", "target")
_MOST_PACKINGS = 2  # A weight that changes more often than to load a checkpoint stays an argument from then on.


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may hold `seconds` to tune each graph for, and `work_dir`, `precision` and `target`."""
    if unknown := set(options or ()).difference(_OPTIONS):
        raise Error(f"the kernsmith back end has no option {min(unknown)!r}: it has {', '.join(_OPTIONS)}")
    results = [node.meta.get("example_value") for node in graph.graph.nodes if node.op.startswith("call")]
    if all(isinstance(result, int | float | torch.SymInt | torch.SymFloat | torch.SymBool) for result in results):
        return graph.forward  # Arithmetic on sizes, between two breaks.
    return _Compiled(graph, {n for n, example in enumerate(example_inputs) if is_weight(example)}, options or {})


def _refuse_shared(tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
    """The graph was traced as if a write to one argument left the others alone."""
    uses = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel())
    if any(uses[tensor.untyped_storage().data_ptr()] > 1 for tensor in written):
        raise Error("the graph writes in place to a tensor whose memory another of its arguments shares: clone one")


@dataclass(frozen=True)
class _Build:
    """An executable, the positions of the arguments that it takes, and the watch over those that it holds packed."""

    executable: Executable
    passed: list[int]
    watch: Watch | None

    def results(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        passed = arguments if len(self.passed) == len(arguments) else [arguments[n] for n in self.passed]
        results = self.executable(*passed)
        results = results if type(results) is tuple else (results,)
        return results if passed else tuple(map(to_torch, results))


class _Compiled:
    """One captured graph. Modules of one class share it, so it has a build for each one's weights."""

    def __init__(self, graph: torch.fx.GraphModule, weights: set[int], options: Mapping[str, Any]) -> None:
        self._graph, self._signature, self._options = graph, Signature(graph), options
        self._weights = weights.difference(n for n, _ in self._signature.open_axes)
        self._views = Views(graph)
        self._traces: list[Traced] = []
        self._calls: dict[Hashable, tuple[Traced, list[Any]]] = {}
        self._latest: dict[Hashable, _Build] = {}  # By variant, like the calls.
        self._packable: dict[Traced, list[int]] = {}
        self._builds: dict[Hashable, _Build] = {}
        self._changes: Counter[tuple[Traced, int]] = Counter()
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        signature = self._signature
        if torch.is_grad_enabled() and any(arguments[n].requires_grad for n in signature.tensors):
            raise Error("kernsmith computes no gradients: call the model inside `with torch.no_grad():`")
        build = self._latest.get(variant := signature.variant(arguments))
        if build is None or (build.watch and build.watch.changed(arguments)):
            with self._lock:
                if variant not in self._calls:
                    self._calls[variant] = self._traced(arguments)
                build = self._latest[variant] = self._current(self._calls[variant][0], arguments)
        trace, listed = self._calls[variant]
        if trace.written:
            _refuse_shared([arguments[n] for n in signature.tensors], [arguments[n] for n in trace.written])
        results: Sequence[Any] = build.results(arguments)
        if trace.written or len(results) < len(listed):
            computed = iter(results)
            for position in trace.written:
                arguments[position].copy_(next(computed))
            results = [next(computed) if item is torch.Tensor else item for item in listed]
        return self._views.restored(arguments, results)

    def _traced(self, arguments: tuple[Any, ...]) -> tuple[Traced, list[Any]]:
        """A trace that suits the arguments, and its results for them."""
        for trace in self._traces:
            if (listed := trace.results_for(arguments)) is not None:
                return trace, listed
        try:
            trace = Traced(self._graph, self._signature, arguments, open_sizes=True)
        except Error as error:
            if not self._signature.open_axes:
                raise
            trace = Traced(self._graph, self._signature, arguments, open_sizes=False)
            logger.warning("compiled a graph for one set of shapes only: %s", error)
        self._traces.append(trace)
        listed = trace.results_for(arguments)
        assert listed is not None
        return trace, listed

    def _current(self, trace: Traced, arguments: tuple[Any, ...]) -> _Build:
        """The build whose packed weights are those among the arguments, as they are now."""
        if trace not in self._packable:
            self._packable[trace] = self._worth_packing(trace, arguments)
        packed = [n for n in self._packable[trace] if self._changes[trace, n] < _MOST_PACKINGS]
        key = trace, *(id(arguments[n]) for n in packed)
        if (build := self._builds.get(key)) is None:
            build = self._builds[key] = self._built(trace, arguments, [n for n in packed if can_watch(arguments[n])])
            for position in packed:
                weakref.finalize(arguments[position], self._discard, key, [position])
        elif build.watch is not None and (changed := build.watch.changed(arguments)):
            self._discard(key, changed)
            return self._current(trace, arguments)
        return build

    def _discard(self, key: tuple[Any, ...], changed: Sequence[int]) -> None:
        self._builds.pop(key, None)
        self._latest.clear()
        self._changes.update((key[0], position) for position in changed)

    def _target(self, arguments: tuple[Any, ...]) -> Target:
        devices = {arguments[n].device.type for n in self._signature.tensors}
        if len(devices) > 1 or not devices <= {"cpu", "cuda"}:
            raise Error(f"the arguments lie on {' and '.join(sorted(devices))}: keep them all on the CPU or on CUDA")
        return Target.of(self._options.get("target", min(devices, default="cpu")))

    def _worth_packing(self, trace: Traced, arguments: tuple[Any, ...]) -> list[int]:
        inputs: dict[int, Any] = dict(zip(self._signature.tensors, trace.module.inputs, strict=True))
        weights = {inputs[n]: n for n in inputs if n in self._weights and n not in trace.written}
        gaining = worth_packing(trace.module, weights.keys())
        return [n for tensor, n in weights.items() if tensor in gaining or needs_copy(arguments[n])]

    def _built(self, trace: Traced, arguments: tuple[Any, ...], packed: Sequence[int]) -> _Build:
        target = self._target(arguments)
        inputs: dict[int, Any] = dict(zip(self._signature.tensors, trace.module.inputs, strict=True))
        watch = Watch({n: arguments[n] for n in packed}, target) if packed else None
        outputs: Any = trace.module.outputs
        module = lang.function(list(inputs.values()), outputs, {inputs[n]: array_of(arguments[n]) for n in packed})
        work_dir, precision = self._options.get("work_dir"), self._options.get("precision")
        if self._options.get("seconds"):
            from kernsmith.tune.entry import tune

            tune(module, target, work_dir=work_dir, seconds=self._options["seconds"], precision=precision)
        return _Build(compile(module, target, work_dir, precision), [n for n in inputs if n not in packed], watch)
