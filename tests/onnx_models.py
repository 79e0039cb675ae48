"""Small ONNX models written as text, and ways to run them."""

import numpy as np
import onnx
import onnxruntime

import kernsmith as ks


def model_of(text, opset=21, **constants):
    """The model of a graph in ONNX's text syntax, without the graph's name."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def node_model(operator, inputs, outputs=1, opset=21, constant=(), **attributes):
    """A model of one node, and its feed. `inputs` are arrays or None; those at the `constant` positions are stored."""
    domain, _, kind = operator.rpartition(".")
    named = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    feed = {name: x for name, x in named.items() if int(name[1:]) not in constant}
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    model = model_of("() => () {}", opset, **{name: x for name, x in named.items() if name not in feed})
    model.graph.node.append(onnx.helper.make_node(kind, names, results, "the_node", domain=domain, **attributes))
    for name, x in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
    return model, feed


def compiled(model, feed, **options):
    """The model's outputs, compiled for the CPU."""
    return listed(ks.compile(ks.from_onnx(model, **options), "cpu")(**feed))


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_agrees_with_onnxruntime(model, *feeds, tolerance=1e-4, **options):
    """Compiles the model once, and runs it on each feed."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    executable = ks.compile(ks.from_onnx(model, **options), "cpu")
    for feed in feeds:
        for got, expected in zip(listed(executable(**feed)), session.run(None, feed), strict=True):
            np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)
