"""A model's inputs as placeholders, with every open size settled by the caller."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from kernsmith import lang
from kernsmith.frontends.onnx.files import dtype_of
from kernsmith.ir.errors import Error
from kernsmith.ir.size import Extent, Size


def placeholders(
    declared: Sequence[onnx.ValueInfoProto],
    wanted: Sequence[str],
    shapes: Mapping[str, Sequence[Extent]],
    dims: Mapping[str, Extent],
) -> dict[str, lang.Tensor]:
    """The `wanted` inputs. A named size takes its value from `dims`, or from its place in one of the `shapes`."""
    by_name = {value.name: value for value in declared}
    names = dict.fromkeys(term for value in declared for dim in _dims(value) for term in _names(dim.dim_param))
    _check_names("input", shapes, by_name)
    _check_names("open size", dims, names)
    sizes = {name: _extent(size, f"size {name!r}") for name, size in dims.items()}
    settled = {name: _fitted(by_name[name], shape, sizes) for name, shape in shapes.items()}

    open_names: dict[str, None] = {}
    unnamed: dict[str, None] = {}
    for name in wanted:
        if not by_name[name].type.HasField("tensor_type"):
            raise Error(f"input {name!r} is not a tensor: sequences, maps and optional values are not supported")
        if name not in settled:
            found = [_size(dim, sizes) for dim in _dims(by_name[name])]
            settled[name] = [size for size in found if size is not None]
            missing = [dim.dim_param for dim, size in zip(_dims(by_name[name]), found, strict=True) if size is None]
            open_names.update(dict.fromkeys(term for text in missing for term in _terms(text) if term not in sizes))
            if "" in missing or not by_name[name].type.tensor_type.HasField("shape"):
                unnamed[name] = None
    _refuse_open([name for name in open_names if name and not name.isdecimal()], list(unnamed))
    return {name: _placeholder(by_name[name], settled[name]) for name in wanted}


def constant_inputs(declared: Sequence[onnx.ValueInfoProto], values: Mapping[str, ArrayLike]) -> dict[str, lang.Tensor]:
    """Copies of the values, in the types of the inputs that they stand for."""
    by_name = {value.name: value for value in declared}
    _check_names("input", values, by_name)
    constants = {}
    for name, value in values.items():
        array, dtype = np.asarray(value), dtype_of(by_name[name].type.tensor_type.elem_type)
        if array.size and not np.can_cast(array.dtype, dtype.arithmetic.numpy, "same_kind"):
            raise Error(f"input {name!r} is {dtype}, but its constant is {array.dtype}")
        constants[name] = lang.constant(array.astype(dtype.numpy), name)
    return constants


def _check_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise Error(f"the model has no {kind} named {unknown[0]!r}; it has: {_listed(list(known)) or 'none'}")


def _refuse_open(names: list[str], inputs: list[str]) -> None:
    reasons = []
    if names:
        example = ", ".join(f"{name!r}: ..." for name in names)
        reasons.append(
            f"the model leaves {_listed(names)} open: pass dims={{{example}}}, each an int or a ks.dim "
            f"(on the command line, --dim {names[0]}=N)"
        )
    if inputs:
        reasons.append(f"the shape of {_listed(inputs)} is open and has no name: pass shapes={{{inputs[0]!r}: (...)}}")
    if reasons:
        raise Error("; ".join(reasons))


def _placeholder(value: onnx.ValueInfoProto, shape: Sequence[Extent]) -> lang.Tensor:
    try:
        return lang.placeholder(shape, dtype_of(value.type.tensor_type.elem_type), name=value.name)
    except Error as error:
        raise Error(f"input {value.name!r}: {error}") from None


def _fitted(value: onnx.ValueInfoProto, given: Sequence[Extent], sizes: dict[str, Extent]) -> list[Extent]:
    """The caller's shape for an input, which must agree with the model's. Its named sizes are added to `sizes`."""
    if not isinstance(given, tuple | list):
        raise Error(f"the shape of {value.name!r} must be a tuple of sizes, not {given!r}")
    shape = [_extent(size, f"each size of {value.name!r}") for size in given]
    if value.type.tensor_type.HasField("shape"):
        dims = _dims(value)
        if len(dims) != len(shape) or any(_is_fixed(d) and d.dim_value != n for d, n in zip(dims, shape, strict=True)):
            expected = ", ".join(str(dim.dim_value) if _is_fixed(dim) else dim.dim_param or "?" for dim in dims)
            raise Error(f"input {value.name!r} has shape ({expected}) in the model, which {tuple(shape)} does not fit")
        for dim, size in zip(dims, shape, strict=True):
            if dim.dim_param:
                sizes.setdefault(dim.dim_param, size)
    return shape


def _extent(size: object, what: str) -> Extent:
    if isinstance(size, Size):
        return size
    if isinstance(size, numbers.Integral) and int(size) >= 0:
        return int(size)
    raise Error(f"{what} must be a non-negative int or a ks.dim, not {size!r}")


def _dims(value: onnx.ValueInfoProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    # Some exporters write -1 for an open size.
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _terms(text: str) -> list[str]:
    """Exporters name a cache's length as a sum, such as `past_sequence_length + 1`."""
    return [term.strip() for term in text.split("+")]


def _names(text: str) -> list[str]:
    return [name for name in (*_terms(text), text) if name and not name.isdecimal()]


def _size(dim: onnx.TensorShapeProto.Dimension, sizes: Mapping[str, Extent]) -> Extent | None:
    if _is_fixed(dim):
        return dim.dim_value
    if dim.dim_param in sizes:
        return sizes[dim.dim_param]
    terms = _terms(dim.dim_param)
    if not all(term in sizes or term.isdecimal() for term in terms):
        return None
    return sum(sizes[term] if term in sizes else int(term) for term in terms)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
