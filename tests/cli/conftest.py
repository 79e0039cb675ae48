"""A way to run commands, and small models for them to work on."""

import json
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from kernsmith.cli import main


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def kernsmith(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. Its first argument is split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run(words, *more):
        status = main([*words.split(), *map(str, more)])
        return Finished(status, *capsys.readouterr())

    return run


@pytest.fixture
def weights():
    return np.random.default_rng(0).standard_normal((24, 40), np.float32)


@pytest.fixture
def model(tmp_path, weights):
    """`model.onnx`: `y = softmax(x @ weights)`, with the batch left open."""
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        model (float[batch, 24] x) => (float[batch, 40] y) {
            [product] scores = MatMul(x, w)
            [shares] y = Softmax(scores)
        }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"
