"""A random prim_func is either refused or computes what running its loops one iteration at a time does."""

import random

import numpy as np
import pytest
from evaluating import run

from kernsmith.frontends.script import from_script
from kernsmith.ir.errors import Error

SIZE = 6
BUFFER = f"T.Buffer(({SIZE}, {SIZE}), 'int64')"
HEADER = f"@T.prim_func\ndef f(A: {BUFFER}, B: {BUFFER}, C: {BUFFER}):\n"


class Program:
    """Writes the same statements as TVMScript and as plain Python."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.script, self.python = [], []
        self.write(1, f"D = T.alloc_buffer(({SIZE}, {SIZE}), 'int64')", "pass")
        if self.random.random() < 0.7:
            self.write(1, f"for i in range({SIZE * SIZE}):")
            self.write(2, f"D[i // {SIZE}, i % {SIZE}] = {self.random.choice(['0', 'i'])}")
        self.body(1, [])
        self.write(1, f"for i in range({SIZE}):")
        self.write(2, f"for j in range({SIZE}):")
        self.write(3, "A[i, j] += D[i, j]" if self.random.random() < 0.5 else "pass")

    def write(self, depth, line, python=None):
        self.script.append(" " * depth + line)
        self.python.append(" " * (depth - 1) + (python or line))

    def index(self, names):
        a, b = (self.random.choice(names or ["0"]) for _ in range(2))
        return self.random.choice([a, a, a, a, "1", f"{a} + 1", f"{a} + {b}", f"{a} // 2", f"(2 * {a} + {b}) % {SIZE}"])

    def element(self, buffers, names):
        return f"{self.random.choice(buffers)}[{self.index(names)}, {self.index(names)}]"

    def store(self, names):
        target, term = self.element("BCCD", names), self.element("AAABCD", names)
        forms = [f"= {term}", "= 2", f"+= {term}", f"-= {term} * 2", f"= {target} * 2 + {term}"]
        return f"{target} {self.random.choice(forms)}"

    def block(self, depth, names):
        self.write(depth, "with T.block():", "if True:")
        axes = ["vi", "vj", "vk"]
        values = self.random.sample([*names, "0", "0"][:3], 3)
        for axis, kind, value in zip(axes, ["spatial", "spatial", "reduce"], values, strict=True):
            value = self.random.choice([value] * 8 + [f"{value} // 2", names[0]])
            extent = 1 if value == "0" else self.random.choice([3, 3, 4])
            self.write(depth + 1, f"{axis} = T.axis.{kind}({extent}, {value})", f"{axis} = {value}")
        target = f"{self.random.choice('CD')}[vi, vj]"
        if self.random.random() < 0.5:
            self.write(depth + 1, "with T.init():", "if vk == 0:")
            self.write(depth + 2, f"{target} = 1")
        self.write(depth + 1, f"{target} {self.random.choice(['=', '+='])} {self.element('AABD', axes)}")

    def body(self, depth, names):
        for _ in range(self.random.choice([1, 1, 2])):
            draw = self.random.random()
            if len(names) < 3 and draw < 0.9 - 0.2 * len(names):
                name = "ijk"[len(names)]
                self.write(depth, f"for {name} in range({self.random.choice(['3', '3', '3', '1, 3', *names])}):")
                self.body(depth + 1, [*names, name])
            elif names and draw > 0.9:
                self.write(depth, f"if {self.index(names)} {self.random.choice(['==', '<'])} {self.index(names)}:")
                self.body(depth + 1, names)
            elif names and self.random.random() < 0.4:
                self.block(depth, names)
            else:
                self.write(depth, self.store(names))

    def results(self, unset):
        """The buffers afterwards, when those that are not inputs start as `unset` says."""
        buffers = {name: np.arange(SIZE * SIZE).reshape(SIZE, SIZE) * n % 11 for n, name in enumerate("ABC", 2)}
        buffers |= {name: np.full((SIZE, SIZE), value) for name, value in unset.items()}
        before = {name: array.copy() for name, array in buffers.items()}
        exec("\n".join(self.python), {}, buffers)
        return before, buffers


@pytest.mark.parametrize("batch", range(5))
def test_a_random_program_is_refused_or_right(batch):
    accepted = 0
    for seed in range(200 * batch, 200 * (batch + 1)):
        program = Program(seed)
        text = HEADER + "\n".join(program.script)
        try:
            module = from_script(text)
        except Error:
            continue
        accepted += 1
        unset = [name for name in "BCD" if name not in module.input_names]
        (before, first), (_, second) = (program.results(dict.fromkeys(unset, value)) for value in (1009, -2003))
        got = run(module, *(before[name] for name in module.input_names))
        for name, result in zip(module.output_names, got if isinstance(got, list) else [got], strict=True):
            defined = first[name] == second[name]
            assert (result == first[name])[defined].all(), text
    assert accepted > 20
