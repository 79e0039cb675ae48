"""Getting an exported program, with its operators reduced to those that have a translation."""

from __future__ import annotations

import inspect
import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from kernsmith.frontends.torch.operators import KEPT_WHOLE
from kernsmith.frontends.torch.recurrent import staying_loops
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, Size, greatest, least


def loaded(path: str | os.PathLike[str]) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        cause = "it is truncated, or not from torch.export.save" if os.path.isfile(path) else "there is no such file"
        raise Error(f"cannot read {os.fspath(path)!r}: {cause}")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise Error(f"cannot read {os.fspath(path)!r} as an exported program: {error}") from error


def exported(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise Error(f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    try:
        with torch.no_grad(), warnings.catch_warnings():
            # Export warns about its own use of PyTorch's deprecated internals.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
            if isinstance(model, torch.nn.Module):
                model = torch.export.export(model, args, dict(kwargs), dynamic_shapes=dynamic_shapes)
            decompositions: Any = torch.export.default_decompositions()
            whole = [op for op in decompositions.keys() if op.overloadpacket.__name__ in KEPT_WHOLE]
            for operator in {*whole, *staying_loops(model.graph)}:
                decompositions.pop(operator)
            program: ExportedProgram = model.run_decompositions(decompositions)
            return program
    except Exception as error:
        raise Error(f"torch.export cannot trace the model with these arguments: {error}") from error


def open_axes(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], shapes: Mapping[str, Sequence[Extent]]
) -> Any:
    """Each open axis is a size of its own. Export finds which must agree, and notes the tests that the model makes."""
    if not shapes or not isinstance(model, torch.nn.Module):
        return None
    try:
        arguments = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Error(f"the example arguments do not fit the model's forward: {error}") from None
    tensors: dict[str, Any] = {}
    for name, value in arguments.items():
        match value:
            case tuple() | list():
                tensors |= {f"{name}_{position}": item for position, item in enumerate(value)}
            case dict() if name not in kwargs:
                tensors |= value
            case _:
                tensors[name] = value
    open_sizes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for name, shape in shapes.items():
        if not isinstance(tensor := tensors.get(name), torch.Tensor):
            raise Error(f"shapes= names {name!r}, but the model's inputs are {', '.join(map(repr, tensors))}")
        axes = {}
        for axis, (extent, example) in enumerate(zip(shape, tensor.shape, strict=False)):
            if isinstance(extent, Size):
                if example < 2:
                    raise Error(f"export takes a size of {example} for a constant: make axis {axis} of {name!r} longer")
                if not least(extent) <= example <= greatest(extent):
                    raise Error(f"axis {axis} of the example for {name!r} is {example} long, which {extent} never is")
                axes[axis] = torch.export.Dim.DYNAMIC(min=least(extent), max=greatest(extent))
        open_sizes[tensor] = axes
    return open_sizes
