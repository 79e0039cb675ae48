"""Whatever takes a path knows the home folder, and refuses what is no path with an error of ours."""

import pytest

import kernsmith as ks

TAKERS = {
    "save": lambda path: compiled("cpu").save(path),
    "load": lambda path: ks.load(path),
    "export_library": lambda path: ks.export_library(compiled("cpu"), path),
    "export_web": lambda path: ks.export_web(compiled("webgpu/browser"), path),
    "write_report": lambda path: ks.write_report(None, path),
    "export_jsonl": lambda path: ks.Database.in_memory().export_jsonl(path),
    "import_jsonl": lambda path: ks.Database.in_memory().import_jsonl(path),
    "from_onnx": lambda path: ks.from_onnx(path),
}


def compiled(target):
    x = ks.placeholder((4,))
    return ks.compile(ks.function([x], [ks.ops.relu(x)]), target)


@pytest.mark.parametrize("taker", TAKERS)
def test_what_is_no_path_is_refused(taker):
    # To `open`, an integer would be a descriptor.
    for path in (None, 1, b"model.so", "model\0.so"):
        with pytest.raises(ks.Error, match=r"expected (a|the) path"):
            TAKERS[taker](path)


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    compiled("cpu").save("~/model.ksx")
    assert ks.load("~/model.ksx").inputs == ks.load(tmp_path / "model.ksx").inputs
    assert ks.Database("~$nobody").path.parent == tmp_path / "~$nobody"
