"""Running modules and tensors through the reference evaluator."""

import numpy as np

from kernsmith import lang
from kernsmith.ir.reference import evaluate
from kernsmith.ir.size import dims_of


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run(module, *arrays, evaluator=evaluate, **sizes):
    """The module's output, or a list of them. Named sizes are keywords."""
    dims = dims_of(*(extent for tensor in module.inputs for extent in tensor.shape))
    given = dict(zip(module.inputs, arrays, strict=True)) | dict(module.constants)
    results = evaluator(module.nodes, given, module.outputs, {dim: sizes[dim.name] for dim in dims})
    return results[0] if len(results) == 1 else results


def values_of(*tensors, evaluator=evaluate):
    """The values of tensors that depend on constants alone."""
    return run(lang.function([], tensors), evaluator=evaluator)


def assert_close(got, expected, tolerance=1e-6):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
