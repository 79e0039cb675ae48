"""ONNX's own node cases, compiled for the CPU: each is right or is refused at import, and enough of them are right."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_models import listed

import kernsmith as ks

LEAST_RIGHT = 1920
# Two steps of bfloat16, as in ONNX's own runner: a case's tolerance is finer than the type.
BFLOAT16_TOLERANCE = 2**-6
# These cases miss their own tolerance on values near zero, and are held to an absolute 1e-6 instead.
NEAR_ZERO = (
    r"test_dft_inverse(_opset19)?",  # It expects rounding noise where the answer is 0.
    r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded.*",  # The graph itself takes log(1 + tiny).
    r"test_geglu(_approximate_none|_float16)?(_expanded)?",  # GELU at -4, where 1 + erf keeps few digits.
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def imported(case):
    """The module and its feed. An input that import needs to know, such as a shape, is bound as a constant."""
    model, (inputs, _) = case.model, case.data_sets[0]
    feed = {value.name: as_array(given) for value, given in zip(model.graph.input, inputs, strict=True)}
    constants = {}
    while True:
        try:
            shapes = {name: np.shape(given) for name, given in feed.items() if not isinstance(given, list)}
            return ks.from_onnx(model, shapes, constants=constants), {
                name: np.asarray(given) for name, given in feed.items()
            }
        except ks.Error as error:
            if not (needed := feed.keys() & re.findall(r"the values of input '([^']*)'", str(error))):
                return None
            constants |= {name: feed.pop(name) for name in needed}


def check(case, module, feed):
    results = listed(ks.compile(module, "cpu")(**feed))
    for got, expected in zip(results, map(np.asarray, map(as_array, case.data_sets[0][1])), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if "float" in expected.dtype.name:
            relative = max(case.rtol, BFLOAT16_TOLERANCE) if expected.dtype.name == "bfloat16" else case.rtol
            absolute = 1e-6 if any(re.fullmatch(pattern, case.name) for pattern in NEAR_ZERO) else case.atol
            np.testing.assert_allclose(got.astype(float), expected.astype(float), relative, absolute)
        else:
            np.testing.assert_array_equal(got, expected)


@pytest.fixture(scope="module")
def accepted():
    with warnings.catch_warnings(action="ignore"):  # Some cases are made by overflowing on purpose.
        cases = collect_testcases()
    return [(case, *found) for case in cases if (found := imported(case)) is not None]


def test_enough_cases_are_accepted(accepted):
    assert len(accepted) >= LEAST_RIGHT


def test_every_accepted_case_is_right(accepted):
    failures = []
    for case, module, feed in accepted:
        try:
            check(case, module, feed)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(repr(error).split())[:300]}")
    assert not failures, "\n".join(failures)
