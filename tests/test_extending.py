"""The architecture page's operator, atom, strategy and dialect work as written there, with no other change."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from emulation import ARM, emulating
from evaluating import normal
from pretend_tuning import factors_of, pretend_tune

import kernsmith as ks
from kernsmith import build
from kernsmith.emit.c.module import DIALECTS
from kernsmith.spaces import default_schedule
from kernsmith.targets.dots import DOTS
from kernsmith.targets.hardware import Language

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def example(heading):
    """The names that the code under a heading defines."""
    names = {}
    exec(re.search(rf"### {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_an_operator_is_fused_and_runs_on_each_kind_of_device(target):
    points, centres = normal(37, 19), normal(11, 19)
    x = ks.placeholder(points.shape)
    distances = example("An operator")["manhattan"](x, ks.constant(centres))
    executable = ks.compile(ks.function([x], [ks.ops.sqrt(distances)]), target)
    assert len(executable.kernels) == 1
    np.testing.assert_allclose(executable(points), np.sqrt(np.abs(points[:, None] - centres).sum(2)), rtol=1e-5)


def test_an_atom_is_chosen_and_gives_the_exact_sums():
    left, right = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in ((13, 37), (37, 21)))
    x = ks.placeholder(left.shape, "uint8")
    module = ks.function([x], [ks.ops.matmul(x, ks.constant(right), dtype="int32")])
    target = ks.Target(f"{ARM} -mattr=+dotprod")
    assert "udot" not in DOTS
    with mock.patch.dict(DOTS):
        example("An atom")
        schedule = default_schedule(module, target)
        assert re.search(r"\budot\s+v\d", build.assembly(schedule.program, target))
        with emulating():
            np.testing.assert_array_equal(ks.compile(schedule)(left), left.astype(np.int32) @ right)


def test_a_strategy_finds_the_bottom_of_a_bowl():
    database, _ = pretend_tune(strategy=example("A strategy")["Jitter"](), max_trials_global=90)
    assert factors_of(database.best_records()[0]) == (16, 4, 8, 32)


def test_a_dialect_prints_a_program_that_is_right(tmp_path):
    a, b = normal(37, 50), normal(50, 29)
    x, w = ks.placeholder(a.shape), ks.placeholder(b.shape)
    target = ks.Target("arm/mali", max_threads=16)
    program = default_schedule(ks.function([x, w], [ks.ops.relu(ks.ops.matmul(x, w))]), target).program
    with mock.patch.dict(DIALECTS, {Language.OPENCL: example("A dialect")["OPENMP"]}):
        artifact = build.build(program, target)
    assert "omp barrier" in artifact.source

    tensors = {tensor: f"t{n}" for n, tensor in enumerate((*program.inputs, *program.outputs, *artifact.workspace))}
    main = [
        *(f"static _Alignas(16) float {name}[{tensor.size}];" for tensor, name in tensors.items()),
        "fread(t0, sizeof t0, 1, stdin); fread(t1, sizeof t1, 1, stdin);",
        *(
            f'for (block = 0; block < {launch.grid}; block++) _Pragma("omp parallel num_threads({launch.threads})") '
            f"{launch.symbol}({', '.join(map(tensors.get, launch.buffers))});"
            for launch in artifact.launches
        ),
        "fwrite(t2, sizeof t2, 1, stdout);",
    ]
    (tmp_path / "main.c").write_text("\n".join(["#include <stdio.h>", artifact.source, "int main(void) {", *main, "}"]))
    subprocess.run(["cc", "-fopenmp", "-o", "main", "main.c", "-lm"], cwd=tmp_path, check=True)
    result = subprocess.check_output(tmp_path / "main", input=a.tobytes() + b.tobytes(), env={})
    np.testing.assert_allclose(np.frombuffer(result, np.float32), np.maximum(a @ b, 0).ravel(), atol=1e-4)
