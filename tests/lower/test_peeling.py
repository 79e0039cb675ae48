"""Peeling leaves a processor no mask to work out while it runs."""

import pytest

import kernsmith as ks
from kernsmith.ir.expr import Holds, Read, walk
from kernsmith.ir.kernel import For, If, Let, Store
from kernsmith.lower import lower
from kernsmith.spaces import default_space

X = ks.placeholder((1, 67, 1203))


def stores(body):
    for statement in body:
        if isinstance(statement, Store):
            yield statement
        elif isinstance(statement, For | Let | If):
            yield from stores((*statement.body, *getattr(statement, "otherwise", ())))


@pytest.mark.parametrize(
    "result",
    [
        ks.ops.concat([X, X, X], 2),
        ks.ops.pad(X, [(0, 0), (0, 0), (2, 3)]),
        ks.compute((1024, 67), lambda i, j: X[0, j, i]),
    ],
    ids=["concat", "pad", "transpose"],
)
def test_masks_depend_on_the_lane_alone(result):
    target = ks.Target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", threads=1)
    schedule = ks.Schedule(ks.function([X], [result]), target)
    default_space(schedule)
    (kernel,) = lower(schedule.program, target.hardware).kernels
    masks = [
        (guard, store.lane)
        for store in stores(kernel.body)
        for guard in (store.mask, *(node.guard for node in walk(*store.values) if isinstance(node, Read | Holds)))
        if store.lane in guard.variables
    ]
    assert masks
    assert all(guard.variables == {lane} for guard, lane in masks)
