"""A model runs in at most twice its weights, although Winograd's method makes some four times as large."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_modules import compiled_with

import kernsmith as ks
from kernsmith.graph import task_key
from kernsmith.spaces import default_space

TARGET = ks.Target("cpu", threads=2)


def stack(channels, side, depth):
    draw = np.random.default_rng(0)
    weights = [draw.standard_normal((channels, channels, 3, 3), np.float32) / (3 * channels**0.5) for _ in range(depth)]
    x = y = ks.placeholder((1, channels, side, side))
    for weight in weights:
        y = ks.ops.conv(y, ks.constant(weight), padding=1)
    return ks.function([x], [y]), weights


def held_bytes(executable):
    return sum(constant.nbytes for constant in executable.plan.constants)


@pytest.mark.parametrize("tile", [2, 4])
def test_a_stack_of_convolutions_keeps_under_twice_its_weights_and_is_right(tile):
    module, weights = stack(192, 61, depth=4)
    executable, _ = compiled_with(
        module, TARGET, default_space, lambda name, options: tile if name == "winograd" else options[0]
    )
    assert held_bytes(executable) < 2 * sum(weight.nbytes for weight in weights)
    x = np.random.default_rng(1).standard_normal((1, 192, 61, 61), np.float32)
    expected = torch.from_numpy(x).double()
    for weight in weights:
        expected = F.conv2d(expected, torch.from_numpy(weight).double(), padding=1)
    np.testing.assert_allclose(executable(x), expected.numpy(), atol=2e-4)


def test_a_lone_operator_may_grow_more():
    module, (weight,) = stack(256, 28, depth=1)
    assert held_bytes(ks.compile(module, TARGET)) >= 4 * weight.nbytes


def test_a_record_made_with_room_to_spare_is_not_that_of_a_model_without():
    first, *_ = ks.extract_tasks(stack(128, 28, depth=2)[0], TARGET)
    crowded, *_ = ks.extract_tasks(stack(128, 28, depth=12)[0], TARGET)
    assert (first.frugal, crowded.frugal) == (False, True)
    assert task_key(first) != task_key(crowded)
