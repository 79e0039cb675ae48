"""Values that importers and compilers have been known to get wrong, each both as an input and as a constant."""

import numpy as np
import pytest
from onnx_models import compiled, node_model

import kernsmith as ks

NAN, INF = np.nan, np.inf
INT_MIN = np.iinfo(np.int32).min


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def case(label, operator, inputs, expected, **options):
    return pytest.param(operator, inputs, expected, options, id=label)


NEGATIVES = -np.arange(2, 15, dtype=np.float32)
RAMP = np.arange(17, dtype=np.float32).reshape(1, 1, 17)
CASES = [
    case("relu keeps nan", "Relu", [f32([NAN, -1, 2])], f32([NAN, 0, 2])),
    case("max keeps nan", "ReduceMax", [f32([1, NAN, 3])], f32([NAN])),
    case("argmax finds nan", "ArgMax", [f32([1, NAN, 3])], i64([1])),
    case("pool keeps nan", "MaxPool", [f32([[[1, NAN, 3, 4]]])], f32([[[NAN, NAN, 4]]]), kernel_shape=[2]),
    case("max of negatives", "ReduceMax", [NEGATIVES], f32([-2])),
    case("min of positives", "ReduceMin", [-NEGATIVES], f32([2])),
    case("product of 13", "ReduceProd", [np.full(13, -2, np.float32)], f32([-8192])),
    case("half sum", "ReduceSum", [np.full(2000, 3, np.float16)], np.float16([6000])),
    case("half mean", "ReduceMean", [np.full(2000, 60, np.float16)], np.float16([60])),
    case("half norm", "ReduceL2", [np.float16([3000, 4000])], np.float16([5000])),
    case("half product", "MatMul", [np.ones(2000, np.float16), np.full(2000, 3, np.float16)], np.float16(6000)),
    case("empty", "Relu", [np.zeros((0, 10), np.float32)], np.zeros((0, 10), np.float32)),
    case("one element", "Neg", [f32([2])], f32([-2])),
    case("no axes", "Neg", [f32(2)], f32(-2)),
    case("sum of nothing", "ReduceSum", [np.zeros((0, 10), np.float32)], f32([[0]])),
    case("softplus", "Softplus", [f32([100, -200])], f32([100, 0])),
    case("softmax", "Softmax", [f32([1000, 1000])], f32([0.5, 0.5])),
    case("log softmax", "LogSoftmax", [f32([1000, 0])], f32([0, -1000])),
    case("log sum exp", "ReduceLogSumExp", [f32([1000, -INF])], f32([1000])),
    case("sigmoid", "Sigmoid", [f32([-200, 200])], f32([0, 1])),
    case("mish", "Mish", [f32([-200, 200])], f32([0, 200])),
    case("gelu", "Gelu", [f32([-1e20, 1e20])], f32([0, 1e20]), approximate="tanh"),
    case("layer norm", "LayerNormalization", [f32([1e4, 1e4 + 1]), f32([1, 1])], f32([-1, 1]), epsilon=0.0),
    case("integer division", "Div", [i32([7, INT_MIN, -7]), i32([0, -1, 2])], i32([0, INT_MIN, -3])),
    case("integer power", "Pow", [i64([3, -1, 2]), i64([39, -3, -1])], i64([3**39, -1, 0])),
    case("mod", "Mod", [i32(-5), i32(3)], i32(1)),
    case("fmod", "Mod", [f32(-5.5), f32(3)], f32(-2.5), fmod=1),
    case("old softmax", "Softmax", [np.zeros((2, 3, 4), "f")], np.full((2, 3, 4), 1 / 12, "f"), opset=11, axis=1),
    case("ceil mode", "MaxPool", [RAMP], f32([[[*range(1, 17, 2), 16]]]), kernel_shape=[2], strides=[2], ceil_mode=1),
    case("round", "Round", [f32([0.5, 1.5, 2.5, -2.5])], f32([0, 2, 2, -2])),
    case(
        "same upper",
        "ConvTranspose",
        [np.ones((1, 1, 4, 4), "f"), np.ones((1, 1, 3, 3), "f")],
        f32([[np.outer(*[[1, 1, 2, 1, 2, 1, 2, 1]] * 2)]]),
        strides=[2, 2],
        auto_pad="SAME_UPPER",
    ),
    case(
        "nearest",
        "Resize",
        [f32([0, 1, 2]), None, f32([1.5])],
        f32([0, 0, 1, 2]),
        constant=[2],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    case("negative index", "Gather", [i32([10, 20, 30]), i64(-1)], i32(30)),
    case("empty slice", "Slice", [i32([10, 20, 30]), i64([2]), i64([2])], i32([]), constant=[1, 2]),
]


@pytest.mark.parametrize("folded", [False, True], ids=["run", "folded"])
@pytest.mark.parametrize(("operator", "inputs", "expected", "options"), CASES)
def test_value(operator, inputs, expected, options, folded):
    if folded:
        options = options | {"constant": range(len(inputs))}
    (got,) = compiled(*node_model(operator, inputs, **options))
    if expected.dtype.kind == "i":
        np.testing.assert_array_equal(got, expected, strict=True)
    else:
        np.testing.assert_allclose(got, expected, 1e-6, 1e-30, strict=True)


@pytest.mark.parametrize("token", [50_000, -50_000])
def test_a_token_outside_the_table_is_an_error(token):
    model, feed = node_model("Gather", [np.zeros((30_000, 2), np.float32), i64([1, token])], constant=[0])
    with pytest.raises(ks.Error, match="index"):
        compiled(model, feed)
