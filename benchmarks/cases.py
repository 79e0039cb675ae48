"""A case is one thing to time: an operator at some shape, or a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from benchmarks.models import ALL_MODELS
from benchmarks.operators import OPERATORS, Operator


@dataclass(frozen=True)
class Case:
    """Plain data, so that another process can build the same case. `kind` names an operator or a model."""

    name: str
    kind: str
    parameters: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    precision: str | None = None  # Each side may narrow a model's products to this type.
    quantised: bool = False
    copies: int = 1  # Of its weights, which calls take in turn. Enough of them keep the cache cold.
    interface: str = "numpy"  # Through which kernsmith is reached.

    @property
    def tolerance(self) -> float:
        if self.quantised:  # A value near a tie rounds either way, and later layers spread that.
            return 5e-2
        return 1e-4 if self.dtype == "float32" and not self.precision else 1e-2

    @property
    def peer_tolerance(self) -> float:
        """A library may narrow more of a model than it was asked to. It is then faster, so it stays in the race."""
        return 0.25 if self.quantised or self.precision else self.tolerance

    @property
    def has_layouts(self) -> bool:
        return not ALL_MODELS[self.kind].reads_text if self.kind in ALL_MODELS else self._operator().has_layouts

    def inputs(self) -> dict[str, np.ndarray]:
        return ALL_MODELS[self.kind].inputs() if self.kind in ALL_MODELS else self._operator().arrays(self.dtype)[0]

    def torch_function(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
        """The case as a function of its inputs, with `convert` applied to every weight."""
        operator = None if self.kind in ALL_MODELS else self._operator()
        module = operator.function if operator else ALL_MODELS[self.kind].torch_module()
        if isinstance(module, torch.nn.Module):
            for tensor in (*module.parameters(), *module.buffers()):
                tensor.data = convert(tensor.data)
            return module
        weights = [convert(torch.from_numpy(array)) for array in operator.arrays(self.dtype)[1].values()]
        return lambda *inputs: operator.function(*inputs, *weights)

    def reference(self) -> np.ndarray:
        """PyTorch's answer in float64. For a quantised model, ONNX Runtime's with every node run as it is written."""
        if self.quantised:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            return onnxruntime.InferenceSession(ALL_MODELS[self.kind].quantised_path(), options).run(
                None, self.inputs()
            )[0]

        def widened(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.double() if tensor.is_floating_point() else tensor

        with torch.inference_mode():
            inputs = [widened(torch.from_numpy(array)) for array in self.inputs().values()]
            return self.torch_function(widened)(*inputs).numpy()

    def write(self, folder: Path, output_shape: tuple[int, ...]) -> dict[str, Any]:
        """Write the files that a side reads, and describe them."""
        np.savez(folder / "inputs.npz", **self.inputs())
        if self.kind in ALL_MODELS:
            model = ALL_MODELS[self.kind]
            path, dims = model.quantised_path() if self.quantised else model.onnx_path(), model.dims
        else:
            path, dims = folder / "operator.onnx", {}
            onnx.save(self._operator().model(self.dtype, output_shape), path)
        return {"case": asdict(self), "folder": str(folder), "onnx": str(path), "dims": dims}

    def _operator(self) -> Operator:
        return OPERATORS[self.kind](**self.parameters)
