"""`torch.compile(model, backend="kernsmith")` gives PyTorch's answers."""

import pytest
import torch

import kernsmith as ks


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.ReLU())


@torch.no_grad()
def test_it_follows_new_shapes_and_changed_weights(model):
    compiled = torch.compile(model, backend="kernsmith")
    for rows in (2, 7, 4):
        x = torch.randn(rows, 5)
        torch.testing.assert_close(compiled(x), model(x))
        model[0].weight.data.mul_(-2)
        torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_sizes_and_tensors_cross_a_graph_break(model):
    def function(x):
        y, rows = model(x), x.shape[0] * 2
        torch._dynamo.graph_break()
        return y + rows

    x = torch.randn(4, 5)
    torch.testing.assert_close(torch.compile(function, backend="kernsmith", dynamic=True)(x), function(x))


@torch.no_grad()
def test_seconds_tunes(model, tmp_path):
    x = torch.randn(2, 5)
    compiled = torch.compile(model, backend="kernsmith", options={"seconds": 5, "work_dir": tmp_path})
    torch.testing.assert_close(compiled(x), model(x))
    assert ks.Database(tmp_path).get_all_tuning_records()


def test_a_graph_that_needs_gradients_is_refused(model):
    with pytest.raises(ks.Error, match="no_grad"):
        torch.compile(model, backend="kernsmith")(torch.randn(2, 5))
