"""PyTorch models, through `torch.export`. Importing this package does not import torch."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kernsmith.frontends.arguments import check_mappings
from kernsmith.ir.errors import Error, missing_extra
from kernsmith.ir.size import Extent
from kernsmith.lang import Module

__all__ = ["from_pt2", "from_torch"]


def from_torch(
    module_or_exported_program: Any,
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    dims: Mapping[str, Extent] | None = None,
) -> Module:
    """The module that computes what a PyTorch module or an exported program does. It shares the weights' memory.

    `shapes` gives inputs, by name, shapes that may hold `ks.dim`s. `dims` gives single sizes that an exported program
    leaves open, each named `INPUT.AXIS`.
    """
    _require_torch()
    check_mappings(example_kwargs=example_kwargs, shapes=shapes, dims=dims)
    from kernsmith.frontends.torch.exporting import exported, open_axes
    from kernsmith.frontends.torch.programs import translated
    from kernsmith.frontends.torch.sizes import Sizes, conditions_of

    model, kwargs = module_or_exported_program, example_kwargs or {}
    args = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    program = exported(model, args, kwargs, open_axes(model, args, kwargs, shapes or {}))
    if changed := [spec.target for spec in program.graph_signature.output_specs if spec.kind.name != "USER_OUTPUT"]:
        raise Error(
            f"the model changes {', '.join(map(repr, changed[:3]))} in place: "
            "call .eval() on it, and return new values instead of writing to arguments"
        )
    sizes = Sizes(program, shapes or {}, dims or {})
    for condition in conditions_of(program):
        sizes.check(condition)
    return translated(program, sizes)


def from_pt2(path: str | os.PathLike[str], dims: Mapping[str, Extent] | None = None) -> Module:
    """The module in a file that `torch.export.save` wrote. PyTorch may unpickle it: load only trusted files."""
    _require_torch()
    from kernsmith.frontends.torch.exporting import loaded

    return from_torch(loaded(path), dims=dims)


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Error(missing_extra("reading PyTorch models", "torch"))
