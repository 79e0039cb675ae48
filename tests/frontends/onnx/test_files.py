"""Reading model files and their external data, whole or damaged."""

import os

import numpy as np
import onnx
import pytest
from onnx_models import model_of, normal

import kernsmith as ks

WEIGHTS = normal(40, 30)


def layer():
    return model_of("(float[2, 40] x) => (float[2, 30] y) { y = MatMul(x, w) }", w=WEIGHTS)


def weights_of(source):
    (array,) = ks.from_onnx(source).constants.values()
    return array


@pytest.fixture
def split_model(tmp_path):
    path = tmp_path / "my models" / "layer.onnx"
    path.parent.mkdir()
    onnx.save(layer(), path, save_as_external_data=True, location="layer.data")
    return path


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def test_external_data_is_found_beside_the_model(split_model):
    np.testing.assert_array_equal(weights_of(str(split_model)), WEIGHTS)


def test_a_download_cache_may_link_both_files_into_another_folder(split_model, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("layer.onnx", "layer.data"):
        (tmp_path / "snapshot" / name).symlink_to(split_model.parent / name)
    np.testing.assert_array_equal(weights_of(tmp_path / "snapshot" / "layer.onnx"), WEIGHTS)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(split_model, tmp_path, way):
    outside = (split_model.parent / "layer.data").rename(tmp_path / "layer.data")
    (split_model.parent / "link").symlink_to(outside)
    point_at(split_model, {"relative": "../layer.data", "absolute": str(outside), "link": "link"}[way])
    with pytest.raises(ks.Error, match="outside the model's folder"):
        ks.from_onnx(split_model)


def test_missing_and_truncated_external_data(split_model):
    os.truncate(split_model.parent / "layer.data", 100)
    with pytest.raises(ks.Error, match=r"'layer\.data' is truncated"):
        ks.from_onnx(split_model)
    (split_model.parent / "layer.data").unlink()
    with pytest.raises(ks.Error, match=r"'layer\.data' is missing"):
        ks.from_onnx(split_model)


def test_a_proto_cannot_find_its_external_data(split_model):
    with pytest.raises(ks.Error, match="pass its path"):
        ks.from_onnx(onnx.load(split_model, load_external_data=False))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    model = model_of("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2))
    del model.opset_import[1:]
    whole, path = model.SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ks.Error, match=r"cut\.onnx is truncated"):
            ks.from_onnx(path)


@pytest.mark.parametrize("content", [b"<html>Not found</html>", b"PK\x03\x04 an archive", b'{"graph": []}'])
def test_a_foreign_file_is_refused(tmp_path, content):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(ks.Error, match=r"other\.json .* not an ONNX model"):
        ks.from_onnx(tmp_path / "other.json")


def test_what_is_no_file_is_refused(tmp_path):
    for source, message in ((tmp_path / "absent.onnx", "No such file"), (tmp_path, "cannot read"), (7, "not int")):
        with pytest.raises(ks.Error, match=message):
            ks.from_onnx(source)


def test_data_that_does_not_fill_its_shape_is_refused():
    model = layer()
    model.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(ks.Error, match="tensor 'w' does not fit its shape"):
        ks.from_onnx(model)
