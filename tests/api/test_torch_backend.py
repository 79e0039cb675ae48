"""`torch.compile(model, backend="kernsmith")` gives PyTorch's answers."""

import copy

import pytest
import torch

import kernsmith as ks
from kernsmith.api import torch_backend


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3), torch.nn.GELU()).eval()


@pytest.fixture
def builds(monkeypatch):
    """The executables that the back end has compiled."""
    made = []

    def compile(*arguments):
        made.append(ks.compile(*arguments))
        return made[-1]

    monkeypatch.setattr(torch_backend, "compile", compile)
    return made


def swap_two(weight):
    values = weight.detach().numpy()
    values[0, :2] = values[0, 1::-1].copy()


EDITS = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[0].weight.data.neg_(),
    "through NumPy": lambda model: swap_two(model[0].weight),
    "of a buffer": lambda model: model[1].running_mean.data.add_(1),
    "by loading": lambda model: model.load_state_dict({name: t + 1 for name, t in model.state_dict().items()}),
    "by new data": lambda model: setattr(model[0].weight, "data", torch.randn(3, 5)),
    "by a new parameter": lambda model: setattr(model[0], "weight", torch.nn.Parameter(torch.randn(3, 5))),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_packed_weights_are_never_stale(edit, model, builds):
    compiled, x = torch.compile(model, backend="kernsmith"), torch.randn(2, 5)
    torch.testing.assert_close(compiled(x), model(x))
    assert len(builds[0].inputs) == 1
    for _ in range(4):
        before = model(x)
        EDITS[edit](model)
        assert not torch.equal(before, model(x))
        torch.testing.assert_close(compiled(x), model(x))
    # Packed once more, and then passed as it is.
    assert len(builds) == 3
    assert len(builds[1].inputs) == 1 < len(builds[2].inputs)


@torch.no_grad()
def test_models_of_one_class_keep_their_own_weights(model, builds):
    other, x = copy.deepcopy(model), torch.randn(2, 5)
    other[0].weight.neg_()
    for each in (model, other) * 3:
        torch.testing.assert_close(torch.compile(each, backend="kernsmith")(x), each(x))
    assert [len(executable.inputs) for executable in builds] == [1, 1]


@torch.no_grad()
def test_a_misaligned_weight_is_watched_to_its_last_byte(model, builds):
    memory, x = bytearray(61), torch.randn(2, 5)
    model[0].weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(3, 5).copy_(model[0].weight)
    compiled = torch.compile(model, backend="kernsmith")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        memory[-1] ^= 0x80
    assert [len(executable.inputs) for executable in builds] == [1, 1]


@torch.no_grad()
def test_a_large_table_is_not_packed(builds):
    table, ids = torch.nn.Embedding(10_000, 8), torch.tensor([5, 9_999])
    torch.testing.assert_close(torch.compile(table, backend="kernsmith")(ids), table(ids))
    assert (10_000, 8) in [port.shape for port in builds[0].inputs]


@torch.no_grad()
def test_weights_that_meet_no_product_are_arguments(builds):
    norm, x = torch.nn.LayerNorm(5), torch.randn(2, 5)
    compiled = torch.compile(norm, backend="kernsmith")
    for _ in range(4):
        norm.weight.data.add_(1)
        torch.testing.assert_close(compiled(x), norm(x))
    assert [len(executable.inputs) for executable in builds] == [3]


@torch.no_grad()
def test_one_executable_serves_many_shapes(model, builds):
    compiled = torch.compile(model, backend="kernsmith")
    for rows, count in [(2, 1), (7, 2), (4, 2), (1000, 2), (3000, 3), (9, 3)]:
        x = torch.randn(rows, 5)
        torch.testing.assert_close(compiled(x), model(x))
        assert len(builds) == count


@torch.no_grad()
def test_sizes_numbers_and_changes_in_place_cross_a_graph_break(model):
    def function(x, scale):
        y, rows = model(x), x.shape[0] * 2
        torch._dynamo.graph_break()
        x *= scale
        return y + rows if rows % 3 else y

    compiled = torch.compile(function, backend="kernsmith", dynamic=True)
    for rows, scale in [(4, 2.0), (5, 0.5), (6, 0.5)]:
        ours = torch.randn(rows, 5)
        theirs = ours.clone()
        torch.testing.assert_close((compiled(ours, scale), ours), (function(theirs, scale), theirs))


@torch.no_grad()
def test_views_stay_views_across_a_graph_break():
    def function(x):
        y = x + 1
        column, row = x.T[1], y[1]
        torch._dynamo.graph_break()
        column += 5
        torch._dynamo.graph_break()
        row *= 3
        torch._dynamo.graph_break()
        rows = y.shape[0] + 1
        torch._dynamo.graph_break()
        return y, rows

    compiled = torch.compile(function, backend="kernsmith", dynamic=True)
    for rows in (4, 6):
        ours = torch.randn(rows, 3)
        theirs = ours.clone()
        torch.testing.assert_close((compiled(ours[1:]), ours), (function(theirs[1:]), theirs))


@torch.no_grad()
def test_seconds_tunes(model, tmp_path):
    x = torch.randn(2, 5)
    compiled = torch.compile(model, backend="kernsmith", options={"seconds": 5, "work_dir": tmp_path})
    torch.testing.assert_close(compiled(x), model(x))
    assert ks.Database(tmp_path).get_all_tuning_records()


def test_writing_to_one_of_two_views_is_refused():
    x = torch.zeros(2, 3)
    with pytest.raises(ks.Error, match="clone one"):
        torch.compile(lambda whole, row: whole.add_(1) + row, backend="kernsmith")(x, x[0])


def test_a_graph_that_needs_gradients_is_refused(model):
    with pytest.raises(ks.Error, match="no_grad"):
        torch.compile(model, backend="kernsmith")(torch.randn(2, 5))
