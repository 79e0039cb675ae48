"""Reading ONNX files, and the tensors stored in or beside them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto

from kernsmith.ir.dtype import DType
from kernsmith.ir.errors import Error
from kernsmith.runtime.files import checked_path

# Integers narrower than a byte: their bits, and the type that holds one once it is unpacked.
PACKED_TYPES: dict[int, tuple[int, DType]] = {
    TensorProto.INT4: (4, DType.INT8),
    TensorProto.UINT4: (4, DType.UINT8),
    TensorProto.INT2: (2, DType.INT8),
    TensorProto.UINT2: (2, DType.UINT8),
}
TYPE_CODES: dict[DType, int] = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType}
_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def dtype_of(code: int) -> DType:
    if code not in _TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise Error(f"the element type {name} is not supported here")
    return _TYPES[code]


def _mapped(path: Path) -> NDArray[np.uint8]:
    """A file's bytes, without a copy."""
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


@dataclass
class ModelFile:
    """A model, and the path that its external data is relative to."""

    proto: onnx.ModelProto
    path: Path | None
    _data_files: dict[Path, NDArray[np.uint8]] = field(default_factory=dict)

    @staticmethod
    def open(source: object) -> ModelFile:
        if isinstance(source, onnx.ModelProto):
            model = ModelFile(source, None)
        elif isinstance(source, str | os.PathLike):
            path = checked_path(source)
            try:
                model = ModelFile(onnx.ModelProto.FromString(_mapped(path).data), path)
            except DecodeError:
                raise Error(f"{path} is truncated or is not an ONNX model: download or export it again") from None
        else:
            raise Error(f"expected the path of an .onnx file or an onnx.ModelProto, not {type(source).__name__}")
        # A file cut between two fields still parses, but then lacks the opsets, which follow the graph.
        if not model.proto.graph.output or not model.proto.opset_import:
            raise Error(f"{model} is truncated or is not an ONNX model: it has no outputs or no opset")
        return model

    def __str__(self) -> str:
        return "the model" if self.path is None else str(self.path)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The tensor's values, or its flat bytes if its type is packed. External data is mapped, not read."""
        if min(tensor.dims, default=0) < 0:
            raise Error(f"tensor {tensor.name!r} has a negative size")
        if tensor.data_type in PACKED_TYPES:
            dtype, shape = DType.UINT8, [-(-math.prod(tensor.dims) * PACKED_TYPES[tensor.data_type][0] // 8)]
        else:
            dtype, shape = dtype_of(tensor.data_type), list(tensor.dims)
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                values = self._external(tensor, math.prod(shape) * dtype.bytes).view(dtype.numpy)
            elif tensor.HasField("raw_data"):
                values = np.frombuffer(tensor.raw_data, dtype.numpy)
            elif tensor.data_type in PACKED_TYPES:
                values = np.array(tensor.int32_data).astype(np.uint8)
            else:
                values = onnx.numpy_helper.to_array(tensor)
            return values.reshape(shape)
        except ValueError:
            raise Error(f"the data of tensor {tensor.name!r} does not fit its shape: the file is damaged") from None

    def _external(self, tensor: TensorProto, length: int) -> NDArray[np.uint8]:
        if self.path is None:
            raise Error("the model keeps its weights in other files: pass its path, so that they can be found")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        path = (self.path.parent / location).resolve()
        # A download cache links the model and its data into one other folder, which is then the model's too.
        if not any(map(path.is_relative_to, (self.path.parent.resolve(), self.path.resolve().parent))):
            raise Error(f"external data {location!r} lies outside the model's folder: move it beside the model")
        if not path.is_file():
            raise Error(f"external data {location!r} is missing: put it beside the model")
        if offset < 0 or offset + length > path.stat().st_size or int(entries.get("length", length)) < length:
            raise Error(f"external data {location!r} is truncated: download or export it again")
        if path not in self._data_files:
            self._data_files[path] = _mapped(path)
        return self._data_files[path][offset : offset + length]
