"""The `.ksx` file: a safetensors file whose tensors are a plan's description as JSON, its code and its constants."""

from __future__ import annotations

import itertools
import json
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from kernsmith.ir.artifact import Launch, TensorMap
from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.ir.expr import Memory, Tensor
from kernsmith.ir.size import Dim, Quotient, Size
from kernsmith.runtime.files import checked_path, written_whole
from kernsmith.runtime.memory import Array, aligned_arrays, bytes_of
from kernsmith.runtime.plan import Check, CompiledKernel, Place, Plan, Region, Step, Temporary
from kernsmith.targets.hardware import Cpu, Gpu, Language
from kernsmith.targets.local_cpu import usable_threads

VERSION = 1  # Raise it when a stored class or the launch convention changes.

_SIGNATURE = b'{"__metadata__":{"kernsmith":'  # After the eight bytes of the header's length.
_PIECE_BYTES = 1 << 20  # A piece is summed while it is still in the cache.
_RECORDS = (
    Plan,
    CompiledKernel,
    Step,
    Place,
    Temporary,
    Check,
    Launch,
    TensorMap,
    Tensor,
    Size,
    Dim,
    Quotient,
    Cpu,
    Gpu,
)
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*_RECORDS, Region, DType, Memory, Language)}


def write_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    blobs: dict[str, Array] = {}
    blobs["plan"] = np.frombuffer(json.dumps(encoded(plan, blobs), separators=(",", ":")).encode(), np.uint8)
    checksum = _checksum({key: zlib.crc32(blob.data) for key, blob in blobs.items()})
    with written_whole(path) as partial:
        try:
            save_file(blobs, partial, {"kernsmith": f"{VERSION} {checksum}"})
        except SafetensorError as error:
            raise OSError(str(error)) from None


def read_plan(path: str | os.PathLike[str]) -> Plan:
    from safetensors import SafetensorError, safe_open

    name = str(checked_path(path))
    try:
        with open(name, "rb") as file:
            start = file.read(8 + len(_SIGNATURE))
        if start[8:] != _SIGNATURE:
            raise Error(f"{name} is not a kernsmith executable, or is truncated: make one with `kernsmith compile`")
        with safe_open(name, "numpy") as stored:
            version, _, checksum = stored.metadata()["kernsmith"].partition(" ")
            if version != str(VERSION):
                raise Error(f"{name} has format {version}, and this kernsmith reads format {VERSION}: compile it again")
            lengths = {key: stored.get_slice(key).get_shape()[0] for key in stored.offset_keys()}
        blobs, sums = _read_blobs(name, lengths)
        if checksum != _checksum(sums):
            raise ValueError("its checksum is wrong")
        plan = decoded(json.loads(blobs["plan"].tobytes()), blobs)
        if not isinstance(plan, Plan):
            raise ValueError("it holds no plan")
        return plan
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror or error}") from None
    except (SafetensorError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"{name} is truncated or damaged ({error}): copy or compile it again") from None


def _read_blobs(path: str, lengths: Mapping[str, int]) -> tuple[dict[str, Array], dict[str, int]]:
    """The blobs that end the file, and their sums. They go straight to where kernels use them, and are held once."""
    blobs = aligned_arrays([((length,), np.dtype(np.uint8)) for length in lengths.values()])
    starts = itertools.accumulate(lengths.values(), initial=-sum(lengths.values()))

    def read(blob: Array, start: int) -> int:
        checksum = 0
        with open(path, "rb") as file:
            file.seek(start, os.SEEK_END)
            for offset in range(0, len(blob), _PIECE_BYTES):
                file.readinto(piece := blob[offset : offset + _PIECE_BYTES].data)
                checksum = zlib.crc32(piece, checksum)
        return checksum

    with ThreadPoolExecutor(usable_threads()) as pool:
        sums = list(pool.map(read, blobs, starts))
    return dict(zip(lengths, blobs, strict=True)), dict(zip(lengths, sums, strict=True))


def _checksum(sums: Mapping[str, int]) -> str:
    return f"{zlib.crc32(json.dumps(sorted(sums.items())).encode()):08x}"


def encoded(value: Any, blobs: dict[str, Array]) -> Any:
    """The value as JSON, in which an object's one key names its type. Bytes and arrays go to `blobs`."""
    if isinstance(value, tuple | list):
        return [encoded(item, blobs) for item in value]
    if isinstance(value, frozenset):
        return {"set": sorted(value)}
    if isinstance(value, bytes):
        blobs[key := f"code.{len(blobs)}"] = np.frombuffer(value, np.uint8)
        return {"bytes": key}
    if isinstance(value, np.ndarray):
        blobs[key := f"constant.{len(blobs)}"] = bytes_of(value)
        return {"array": [key, value.dtype.name, value.shape]}
    if isinstance(value, Enum):
        return {type(value).__name__: [value.value]}
    if is_dataclass(value):
        kind = next(kind for kind in _RECORDS if isinstance(value, kind))
        return {kind.__name__: [encoded(getattr(value, field.name), blobs) for field in fields(kind)]}
    return value.item() if isinstance(value, np.generic) else value


def decoded(data: Any, blobs: Mapping[str, Array]) -> Any:
    """The inverse of `encoded`. Lists come back as tuples."""
    match data:
        case list():
            return tuple(decoded(item, blobs) for item in data)
        case {"set": items}:
            return frozenset(items)
        case {"bytes": key}:
            return blobs[key].tobytes()
        case {"array": [key, dtype, shape]}:
            return blobs[key].view(DType(dtype).numpy).reshape(shape)
        case dict():
            [(kind, values)] = data.items()
            return _CLASSES[kind](*decoded(values, blobs))
    return data
