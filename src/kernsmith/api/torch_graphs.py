"""A graph that `torch.compile` captured, as a module that serves a range of sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from kernsmith import lang
from kernsmith.frontends.torch.exporting import exported
from kernsmith.frontends.torch.programs import translated
from kernsmith.frontends.torch.sizes import LEAST_TRACED, Sizes, axes_of, conditions_of, symbol_of, value_at
from kernsmith.ir.size import Extent

# An open size is bounded by the larger of these. One that outgrows its bound is compiled again, with a wider.
_LEAST_BOUND = 1024
_HEADROOM = 16


class Signature:
    """Which of a captured graph's arguments are tensors, and which sizes and numbers may differ from call to call."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        # A Python float arrives as a tensor, whose `item` the graph takes.
        self.tensors = [
            n
            for n, (node, example) in enumerate(zip(nodes, examples, strict=True))
            if isinstance(example, torch.Tensor) and {user.target for user in node.users} != {"item"}
        ]
        self.open_axes = [
            (n, axis)
            for n in self.tensors
            for axis, size in enumerate(examples[n].shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        ]
        sources = {symbol_of(examples[n].shape[axis]): (n, axis) for n, axis in self.open_axes}
        sources.pop(None, None)
        others = {n: symbol_of(example) for n, example in enumerate(examples) if n not in self.tensors}
        self.lengths = {n: sources[symbol] for n, symbol in others.items() if symbol in sources}
        self._numbers = [n for n in others if n not in self.lengths]

    def variant(self, arguments: Sequence[Any]) -> Hashable:
        """What tells apart the calls that one capture serves. By text, NaN equals itself."""
        if not self._numbers and not self.open_axes:
            return None
        return repr(self.numbers(arguments)), *[arguments[n].shape[axis] for n, axis in self.open_axes]

    def numbers(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """The arguments that are compiled in, by position."""
        given = {n: arguments[n] for n in self._numbers}
        return {n: np.array(x.item())[()] if isinstance(x, torch.Tensor) else x for n, x in given.items()}


class Views:
    """The results that share memory with an argument or with another result. The caller may go on to write to them."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        listed: Any = graph.graph.output_node().args[0]
        nodes = [*graph.graph.find_nodes(op="placeholder"), *listed]
        self._examples: list[Any] = [getattr(node, "meta", {}).get("example_value") for node in nodes]
        self._count = len(nodes) - len(listed)
        tensors = {n: each for n, each in enumerate(self._examples) if isinstance(each, torch.Tensor)}
        memories = {n: (each.untyped_storage()._cdata, each.dtype) for n, each in tensors.items()}
        owners: dict[Any, int] = {}
        for n, each in tensors.items():
            # Our results are dense, so only one that was dense in PyTorch has its elements in the same places.
            if n < self._count or (each._base is None and torch._prims_common.is_contiguous_or_false(each)):
                owners.setdefault(memories[n], n)
        self._bases = {n: owners[m] for n, m in memories.items() if n >= self._count and owners.get(m, n) != n}

    def restored(self, arguments: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        if not self._bases:
            return results
        point: dict[Any, int] = {}
        for example, given in zip(self._examples, arguments, strict=False):
            if isinstance(example, torch.Tensor):
                point.update(zip(map(symbol_of, _geometry(example)), _geometry(given), strict=True))
            else:
                point[symbol_of(example)] = given
        values = [*arguments, *results]
        for n, base in self._bases.items():
            view, whole = ([_number(size, point) for size in _geometry(self._examples[m])] for m in (n, base))
            rank, start = len(view) // 2, values[base].storage_offset() + view[-1] - whole[-1]
            values[n] = values[base].as_strided(view[:rank], view[rank:-1], start)
        return values[self._count :]


def _geometry(tensor: torch.Tensor) -> list[Any]:
    return [*tensor.shape, *tensor.stride(), tensor.storage_offset()]


def _number(item: Any, point: dict[Any, int]) -> Any:
    """The value of a symbolic number. Anything else is as it is."""
    if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
        return item.node.pytype(value_at(item.node.expr, point))
    return item


class _OverTensors(torch.nn.Module):
    """The graph with its numbers fixed, and its lengths taken from the tensors that have them."""

    def __init__(self, graph: torch.fx.GraphModule, signature: Signature, numbers: dict[int, Any]) -> None:
        super().__init__()
        self.captured, self._signature, self._numbers = graph, signature, numbers

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self._signature.tensors, tensors, strict=True)) | self._numbers
        given |= {n: given[source].shape[axis] for n, (source, axis) in self._signature.lengths.items()}
        return self.captured(*(given[n] for n in range(len(given))))


class Traced:
    """The module for arguments like these, whose inputs are the signature's tensors.

    Its first outputs are the new values of the arguments at the positions `written`.
    """

    def __init__(
        self, graph: torch.fx.GraphModule, signature: Signature, arguments: Sequence[Any], open_sizes: bool
    ) -> None:
        self._signature = signature
        self._numbers = signature.numbers(arguments)
        # Export tells its inputs apart by identity, and must not write to the caller's.
        tensors = tuple(torch.empty_like(arguments[n]) for n in signature.tensors)
        opened = signature.open_axes if open_sizes else []
        axes = [{axis: torch.export.Dim.AUTO for m, axis in opened if m == n} for n in signature.tensors]
        program = exported(
            _OverTensors(graph, signature, self._numbers), tensors, {}, (tuple(axes),) if opened else None
        )

        self._axes = list(axes_of(program).values())
        self._conditions = conditions_of(program)
        self._ranges: dict[Any, range] = {}
        dims: dict[str, Extent] = {}
        for (name, size), length in zip(axes_of(program).items(), self._lengths(arguments), strict=True):
            if (symbol := symbol_of(size)) is not None and symbol not in self._ranges:
                declared = program.range_constraints[symbol]
                low = max(int(declared.lower), LEAST_TRACED)
                high = int(min(declared.upper, max(_LEAST_BOUND, _HEADROOM * length)))
                self._ranges[symbol] = range(low, high + 1)
                dims[name] = lang.dim(f"size{len(dims)}", high, low, length)
        self.module = translated(program, Sizes(program, {}, dims))

        positions = dict(zip(self.module.input_names, signature.tensors, strict=True))
        self.written = [positions[name] for name in program.graph_signature.user_inputs_to_mutate.values()]
        listed: Any = program.graph.output_node().args[0]
        self._results = [getattr(item, "meta", {"val": item})["val"] for item in listed[len(self.written) :]]

    def _lengths(self, arguments: Sequence[Any]) -> list[int]:
        return [length for n in self._signature.tensors for length in arguments[n].shape]

    def results_for(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The graph's results, with `torch.Tensor` in place of each tensor. None if these arguments do not suit it."""
        pairs = list(zip(self._axes, self._lengths(arguments), strict=True))
        point = {symbol_of(size): length for size, length in pairs}
        suits = (
            repr(self._signature.numbers(arguments)) == repr(self._numbers)  # By text, NaN equals itself.
            and all(point[symbol] in allowed for symbol, allowed in self._ranges.items())
            and all(_number(size, point) == length for size, length in pairs)
            and all(value_at(condition, point) for condition in self._conditions)
        )
        if not suits:
            return None
        return [torch.Tensor if isinstance(item, torch.Tensor) else _number(item, point) for item in self._results]
