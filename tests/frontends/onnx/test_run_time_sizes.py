"""Shape arithmetic on sizes that are known only at call time: one executable agrees with ONNX Runtime at each size."""

import numpy as np
import pytest
from onnx_models import assert_agrees_with_onnxruntime, model_of, normal

import kernsmith as ks

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "zeros": [0],
    "ones": [1],
    "twos": [2],
    "minus": [-1],
    "end": [2**63 - 1],
    "half": np.float32(0.5),
    "table": normal(1, 16, 6),
    "filter": normal(2, 6, 3),
    "doubling": np.float32([1, 2, 1]),
}
SIZES = "shape = Shape(x)  batch = Gather(shape, zeros)  length = Gather(shape, ones)  count = Gather(shape, one)"
BODIES = {
    "heads": "to = Concat<axis: int = 0>(batch, length, twos, minus)  r = Reshape(x, to)  y = Transpose(r)",
    "rows": "rows = Mul(batch, length)  to = Concat<axis: int = 0>(rows, minus)  y = Reshape(x, to)",
    "product": "to = ReduceProd(shape)  y = Reshape(x, to)",
    "positions": "p = Slice(table, zeros, length, ones)  y = Add(x, p)",
    "range": "i = Range(zero, count, one)  p = Gather<axis: int = 1>(table, i)  y = Add(x, p)",
    "last token": "y = Slice(x, minus, end, ones)",
    "all but the first": "y = Slice(x, ones, end, ones)",
    "every other": "y = Slice(x, zeros, end, ones, twos)",
    "first token": "y = Gather<axis: int = 1>(x, zero)",
    "expand": """to = Concat<axis: int = 0>(batch, minus, minus)  keep = Equal(to, minus)
        settled = Where(keep, ones, to)  y = Expand(table, settled)""",
    "causal mask": """square = Concat<axis: int = 0>(length, length)
        full = ConstantOfShape<value = float[1] {1}>(square)
        mask = Trilu<upper: int = 0>(full)  y = MatMul(mask, x)""",
    "size as a value": "n = Cast<to: int = 1>(count)  root = Sqrt(n)  y = Div(x, root)",
    "scaled size": """n = Cast<to: int = 1>(length)  scaled = Mul(n, half)  whole = Ceil(scaled)
        stop = Cast<to: int = 7>(whole)  y = Slice(x, zeros, stop, ones)""",
    "concat": "y = Concat<axis: int = 1>(x, x, x)",
    "tile": "times = Concat<axis: int = 0>(batch, length, ones)  y = Tile(table, times)",
    "mean": "y = ReduceMean(x, ones)",
    "running sum": "y = CumSum(x, one)",
    "convolution": """t = Transpose<perm = [0, 2, 1]>(x)
        y = Conv<strides = [2], auto_pad = "SAME_UPPER">(t, filter)""",
    "pool": """t = Transpose<perm = [0, 2, 1]>(x)
        y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(t)""",
    "nearest": 'y = Resize(x, "", doubling)',
    "linear": 'y = Resize<mode = "linear">(x, "", doubling)',
}


def model_with(body):
    return model_of(f"(float[b, s, 6] x) => (y) {{ {SIZES} {body} }}", **CONSTANTS)


@pytest.mark.parametrize("name", BODIES)
def test_agrees_at_every_size(name):
    feeds = [{"x": normal(batch, length, 6)} for batch, length in ((1, 1), (3, 7), (4, 16))]
    dims = {"b": ks.dim("b", max=4), "s": ks.dim("s", max=16)}
    assert_agrees_with_onnxruntime(model_with(BODIES[name]), *feeds, dims=dims)


def test_attention_over_a_growing_cache():
    model = model_of(
        """(float[1, 4, s, 8] q, float[1, 2, s, 8] k, float[1, 2, past, 8] cache) => (y, keys, values) {
            y, keys, values = Attention<is_causal = 1>(q, k, k, "", cache, cache)
        }""",
        opset=23,
    )
    feeds = [
        {"q": normal(1, 4, new, 8), "k": normal(1, 2, new, 8), "cache": normal(1, 2, past, 8, seed=1)}
        for new, past in ((5, 0), (1, 5), (3, 6))
    ]
    assert_agrees_with_onnxruntime(model, *feeds, dims={"s": ks.dim("s", max=8), "past": ks.dim("past", max=8)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (BODIES["positions"], "at some run-time sizes only"),
        ("single = Equal(length, ones)  to = Where(single, minus, shape)  y = Expand(x, to)", "s == 1 cannot be"),
        ("y = Add(x, table)", "cannot be broadcast"),
    ],
)
def test_what_holds_only_at_some_sizes_is_refused(body, message):
    with pytest.raises(ks.Error, match=message):
        ks.from_onnx(model_with(body), dims={"b": 1, "s": ks.dim("s", max=17)})
