"""The real models that benchmarks run: each as an ONNX file, a PyTorch module and seeded inputs.

`python benchmarks/models.py [NAME ...]` downloads and exports them, and prints their paths. Exported files are kept in
the folder that `KERNSMITH_MODELS` names, or else in the user's cache.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

TOKENS = 128
IMAGE = (1, 3, 224, 224)
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Model:
    """A Hugging Face model: an image classifier that gives logits, or a text encoder that gives hidden states.

    With a `config` it has seeded random weights, and needs no network.
    """

    name: str
    repository: str = ""
    reads_text: bool = False
    published_onnx: tuple[str, str] | None = None  # Repository and file. Without one, the module is exported.
    config: tuple[str, dict[str, Any]] | None = None  # A type of model, and what differs from its defaults.
    dtype: str = "float32"

    @property
    def dims(self) -> dict[str, int]:
        """Values for the sizes that the ONNX file leaves open, matching `inputs`."""
        return {"batch_size": 1, "sequence_length": TOKENS} if self.reads_text else {}

    def inputs(self, batch: int = 1) -> dict[str, NDArray[Any]]:
        """Seeded inputs by ONNX name, in the order of the module's arguments."""
        random = np.random.default_rng(0)
        if not self.reads_text:
            return {"pixel_values": random.standard_normal((batch, *IMAGE[1:]), np.float32).astype(self.dtype)}
        ids = random.integers(1000, 30000, (batch, TOKENS), np.int64)
        return dict(zip(TEXT_INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))

    def torch_module(self) -> Any:
        """A module in evaluation mode that takes the inputs by position and returns one tensor."""
        import torch
        import transformers

        loader = transformers.AutoModel if self.reads_text else transformers.AutoModelForImageClassification
        names = list(self.inputs())

        class FirstOutput(torch.nn.Module):
            def __init__(self, network: torch.nn.Module) -> None:
                super().__init__()
                self.network = network

            def forward(self, *arguments: torch.Tensor) -> Any:
                return self.network(**dict(zip(names, arguments, strict=True)))[0]

        if self.config is None:
            return FirstOutput(loader.from_pretrained(self.repository)).eval()
        torch.manual_seed(0)
        network = loader.from_config(transformers.AutoConfig.for_model(self.config[0], **self.config[1]))
        return FirstOutput(network).to(getattr(torch, self.dtype)).eval()

    def onnx_path(self) -> Path:
        """The ONNX file, downloaded or exported on first use."""
        if self.published_onnx is not None:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(*self.published_onnx))
        return _kept(f"{self.name}.onnx", self._export)

    def quantised_path(self) -> Path:
        """As ONNX Runtime advises: a text model quantised dynamically, and an image model as QDQ."""
        return _kept(f"{self.name}-quantised.onnx", self._quantise)

    def _quantise(self, path: Path) -> None:
        from onnxruntime import quantization

        if self.reads_text:
            return quantization.quantize_dynamic(self.onnx_path(), path)
        samples = SimpleNamespace(get_next=[None, self.inputs()].pop)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(self.onnx_path(), path, samples, per_channel=True, activation_type=unsigned)

    def _export(self, path: Path) -> None:
        import torch

        # Export takes a size of one for a constant, so an open batch is traced at two.
        inputs = self.inputs(batch=2 if self.reads_text else 1)
        open_sizes = (tuple(dict(enumerate(self.dims)) for _ in inputs),) if self.reads_text else None
        torch.onnx.export(
            self.torch_module(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["last_hidden_state" if self.reads_text else "logits"],
            dynamic_shapes=open_sizes,
            external_data=False,
            verbose=False,
        )


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    folder = Path(os.environ.get("KERNSMITH_MODELS") or platformdirs.user_cache_path("kernsmith") / "models")
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted export must not leave a file that looks finished.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write(Path(scratch) / name)
            (Path(scratch) / name).replace(folder / name)
    return folder / name


MODELS = {
    model.name: model
    for model in (
        Model("resnet50", "microsoft/resnet-50"),
        Model("minilm", "sentence-transformers/all-MiniLM-L6-v2", True, ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        Model("vit", "google/vit-base-patch16-224"),
        Model("bert", "google-bert/bert-base-uncased", True),
    )
}
HALF_MODELS = {
    model.name: model
    for model in (
        Model("resnet50 float16", config=("resnet", {"num_labels": 1000}), dtype="float16"),
        Model("bert float16", reads_text=True, config=("bert", {}), dtype="float16"),
    )
}
ALL_MODELS = MODELS | HALF_MODELS

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(name, ALL_MODELS[name].onnx_path(), flush=True)
