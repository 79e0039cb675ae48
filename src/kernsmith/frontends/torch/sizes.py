"""An exported program's symbolic sizes, as extents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from kernsmith import lang
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, at_most, greatest, least, product
from kernsmith.lang.tensor import extent_of

# Export reasons as if no open size were below this, and means the graph to serve the smaller ones too.
_LEAST_TRACED = 2


class Sizes:
    """The value of each symbol, from `shapes`, from `dims`, or else from the range that the program declares."""

    def __init__(
        self,
        program: ExportedProgram,
        inputs: Mapping[str, torch.Tensor],
        shapes: Mapping[str, Sequence[Extent]],
        dims: Mapping[str, Extent],
    ) -> None:
        axes = {f"{name}.{axis}": size for name, tensor in inputs.items() for axis, size in enumerate(tensor.shape)}
        given = dict(dims)
        for name, shape in shapes.items():
            if name not in inputs or len(shape) != inputs[name].ndim:
                known = ", ".join(f"{name!r} of {tensor.ndim} axes" for name, tensor in inputs.items())
                raise Error(f"shapes= gives {name!r} {len(shape)} axes, but the model's inputs are {known}")
            given |= {f"{name}.{axis}": extent for axis, extent in enumerate(shape)}
        if unknown := given.keys() - axes.keys():
            raise Error(f"the model has no size named {min(unknown)!r}: its sizes are {', '.join(axes)}")
        self._values: dict[Any, Extent] = {}
        for name in [*given, *axes]:
            size = axes[name]
            if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol and symbol not in self._values:
                self._values[symbol] = _chosen(name, given.get(name), program.range_constraints[symbol])
        for name, extent in given.items():
            if self.extent(axes[name]) != extent:
                raise Error(f"the program was exported with {name} = {self.extent(axes[name])}, not {extent}")

    def extent(self, size: int | torch.SymInt) -> Extent:
        return self._of(size.node.expr) if isinstance(size, torch.SymInt) else size

    def _of(self, formula: Any) -> Extent:
        if formula.is_Integer:
            return int(formula)
        if formula in self._values:
            return self._values[formula]
        match type(formula).__name__, [self._of(part) for part in formula.args]:
            case "Add", terms:
                return sum(terms)
            case "Mul", factors:
                return product(factors)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [dividend, divisor]:
                return dividend // divisor
            case "Mod" | "PythonMod", [dividend, divisor]:
                return dividend % divisor
            case "Min" | "Max" as end, [first, second] if at_most(first, second) or at_most(second, first):
                return first if at_most(first, second) == (end == "Min") else second
        raise Error(f"the size {formula} depends on data, or is no polynomial of the inputs' sizes")


def _chosen(name: str, given: Extent | None, declared: Any) -> Extent:
    low = int(declared.lower) if declared.lower > _LEAST_TRACED else 0
    if given is None:
        if not declared.upper.is_Integer:
            raise Error(
                f"the size {name} is left open: pass dims={{{name!r}: 128}} or a ks.dim (--dim {name}=1:512), "
                "or export it with a maximum"
            )
        return lang.dim(name, max=int(declared.upper), min=max(low, 1))
    extent = extent_of(given, name)
    if least(extent) < low or greatest(extent) > declared.upper:
        raise Error(f"{name} = {extent} can leave the range {low}..{declared.upper} for which the program was exported")
    return extent
