"""The forms that schedules rely on, and the messages for arguments that do not fit."""

import pytest

import kernsmith as ks
from kernsmith import ops
from kernsmith.ir.expr import Read, factors


def x(*shape, dtype="float32"):
    return ks.placeholder(shape, dtype, "x")


def nodes_of(function, *inputs):
    return ks.function(inputs, function(*inputs)).nodes


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.matmul, [(2, 3, 4), (4, 5)]),
        (ops.linear, [(3, 4), (5, 4), (5,)]),
        (lambda *t: ops.einsum("bij,bkj->bik", *t), [(2, 3, 4), (2, 5, 4)]),
        (lambda *t: ops.conv(*t, stride=2, padding=1), [(1, 4, 9, 9), (6, 4, 3, 3), (6,)]),
        (lambda *t: ops.conv(*t, padding=1, groups=2), [(1, 4, 9, 9), (6, 2, 3, 3)]),
        (lambda *t: ops.conv_transpose(*t, stride=2, padding=1), [(1, 4, 9, 9), (4, 6, 4, 4)]),
    ],
)
def test_a_contraction_is_one_sum_of_two_reads(function, shapes):
    inputs = [x(*shape) for shape in shapes]
    (stage,) = [node for node in nodes_of(function, *inputs) if node.reducer is not None]
    terms = factors(stage.values[0])
    assert [term.tensor for term in terms if isinstance(term, Read)] == inputs[:2] and len(terms) == 2
    assert all(digit in stage.axes + stage.reduce_axes for t in terms for i in t.indices for digit in i.terms)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: ops.reshape(t, (4, 6)),
        ops.transpose,
        lambda t: ops.slice(t, 2, 1, None, 2),
        lambda t: ops.take(t, -1, 1),
        lambda t: ops.pad(t, [(0, 0), (1, 2), (0, 1)], value=3),
        lambda t: ops.broadcast_to(t, (5, 2, 3, 4)),
        lambda t: ops.resize(t, (8,)),
    ],
)
def test_a_view_is_one_read(view):
    (stage,) = nodes_of(view, x(2, 3, 4))
    assert isinstance(stage.values[0], Read) and not stage.values[0].children


def test_every_stage_carries_the_name():
    nodes = nodes_of(lambda t: ops.attention(t, t, t, causal=True, name="mine"), x(2, 5, 4))
    assert {node.outputs[0].name.partition(".")[0] for node in nodes} == {"mine"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.add(x(2, 3), x(4)), r"\(2, 3\) and \(4,\) cannot be broadcast"),
        (lambda: ops.matmul([[1.0]], x(1, 1)), "needs a ks tensor, not list"),
        (lambda: ops.linear(x(2, 3), x(4, 3), x(5)), "cannot be broadcast"),
        (lambda: ops.conv(x(1, 4, 5), x(2, 3, 3)), "4 channels in 1 groups"),
        (lambda: ops.conv(x(1, 4, 5), x(2, 4, 3), x(3)), "its bias has shape"),
        (lambda: ops.conv(x(1, 4, 5), x(2, 4, 7)), "does not fit"),
        (lambda: ops.conv(x(1, 4, 5), x(2, 4, 3), stride=0), "stride must be"),
        (lambda: ops.conv(x(1, 4, 5), x(2, 4, 3), padding="full"), "padding must be"),
        (lambda: ops.pad(x(4), [(-4, 5)], "wrap"), "no elements to repeat"),
        (lambda: ops.pad(x(0), [(1, 1)], "edge"), "no elements to repeat"),
        (lambda: ops.reshape(x(2, 3), (4, -1)), "cannot reshape"),
        (lambda: ops.reshape(x(2, 3), (-2, -3)), "cannot reshape"),
        (lambda: ops.transpose(x(2, 3), (0, 0)), "one axis twice"),
        (lambda: ops.sum(x(2, 3), 2), "axis 2 is outside"),
        (lambda: ops.concat([x(2, 3), x(2, 4)]), "cannot join"),
        (lambda: ops.split(x(5), 2), "cannot split"),
        (lambda: ops.take(x(5), x(2)), "must be integers"),
        (lambda: ops.take(x(5), 5), "bounds"),
        (lambda: ops.einsum("ij,j->k", x(2, 3), x(3)), "does not fit"),
        (lambda: ops.top_k(x(3), 4), "cannot take 4"),
        (lambda: ops.attention(x(3, 2, 4), x(2, 2, 4), x(2, 2, 4)), "cannot share"),
        (lambda: ops.resize(x(3), (6,), mode="area"), "cannot be 'area'"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(ks.Error, match=message):
        mistake()
