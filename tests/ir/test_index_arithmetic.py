"""Index, guard and size arithmetic agrees with Python's integers on seeded random formulas."""

import itertools
import operator
import pickle
import random

import pytest

from kernsmith.ir.guard import Guard
from kernsmith.ir.index import Index, Part, Var, flattened, unflattened
from kernsmith.ir.printer import Printer
from kernsmith.ir.size import Dim, Size, at_most, ceil_div, divide, greatest, least, value_of

N, M = Dim("n", 1, 6), Dim("m", 0, 4)
n, m = Size.of(N), Size.of(M)
ALL_SIZES = [{N: first, M: second} for first in range(1, 7) for second in range(5)]
SEEDS = range(8)
run_time_or_not = pytest.mark.parametrize("run_time", [False, True], ids=["constant", "run-time"])


def value(index, point, sizes):
    """The meaning of a normal form, from its definition."""
    total = value_of(index.offset, sizes)
    for digit, coefficient in index.terms.items():
        if isinstance(digit, Part):
            part = value(digit.form, point, sizes) // value_of(digit.divisor, sizes)
            total += value_of(coefficient, sizes) * (part % value_of(digit.modulus, sizes) if digit.modulus else part)
        else:
            total += value_of(coefficient, sizes) * point[digit]
    return total


class Formulas:
    """Draws an index together with a function that computes it from plain integers."""

    def __init__(self, seed, run_time):
        self.random = random.Random(seed)
        self.positive = [1, 2, 3, 4, 6, 8, 12] + [n, n, 2 * n, n + 1, m + 1, n * (m + 1), (n + 1) // 2] * run_time
        self.signed = [*self.positive, 0, -1, -2, -3, -8] + [-n, m, m - 2] * run_time
        self.sizes = ALL_SIZES if run_time else [{}]
        self.redraw_variables()

    def redraw_variables(self):
        self.variables = [Var(name, self.random.choice(self.positive)) for name in "ijk"]

    def draw(self, depth=3):
        if depth == 0:
            var = self.random.choice(self.variables)
            return var.index, lambda point, sizes: point[var]
        left, on_left = self.draw(depth - 1)
        op = self.random.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
        if op in (operator.add, operator.sub) and self.random.random() < 0.7:
            right, on_right = self.draw(self.random.randrange(depth))
            scale = self.random.choice(self.positive)
            return op(left * scale, right), lambda p, s: op(on_left(p, s) * value_of(scale, s), on_right(p, s))
        extent = self.random.choice(self.positive if op in (operator.floordiv, operator.mod) else self.signed)
        return op(left, extent), lambda point, sizes: op(on_left(point, sizes), value_of(extent, sizes))

    def points(self, count=12):
        for _ in range(count):
            sizes = self.random.choice(self.sizes)
            ends = {var: value_of(var.extent, sizes) - 1 for var in self.variables}
            yield {var: self.random.choice([0, end, self.random.randint(0, end)]) for var, end in ends.items()}, sizes


def rounds(seed, run_time, count):
    formulas = Formulas(seed, run_time)
    for _ in range(count // 5 if run_time else count):
        formulas.redraw_variables()
        yield formulas


@run_time_or_not
@pytest.mark.parametrize("seed", SEEDS)
def test_a_normal_form_has_the_value_of_its_formula_and_stays_within_its_bounds(seed, run_time):
    for formulas in rounds(seed, run_time, 200):
        index, meaning = formulas.draw(4)
        for point, sizes in formulas.points():
            expected = meaning(point, sizes)
            assert value(index, point, sizes) == expected, (index, point, sizes)
            low, high = (value_of(bound, sizes) for bound in index.bounds)
            assert low <= expected <= high, (index, point, sizes)


@run_time_or_not
@pytest.mark.parametrize("seed", SEEDS)
def test_substituting_is_composing(seed, run_time):
    for formulas in rounds(seed, run_time, 100):
        outer, on_outer = formulas.draw()
        inner = {var: formulas.draw(2) for var in formulas.variables}
        composed = outer.substituted({var: index % var.extent for var, (index, _) in inner.items()})
        for point, sizes in formulas.points():
            moved = {var: meaning(point, sizes) % value_of(var.extent, sizes) for var, (_, meaning) in inner.items()}
            assert value(composed, point, sizes) == on_outer(moved, sizes), (outer, inner, point, sizes)


@run_time_or_not
@pytest.mark.parametrize("seed", SEEDS)
def test_quotient_and_remainder_rejoin_to_the_same_value(seed, run_time):
    for formulas in rounds(seed, run_time, 100):
        index, meaning = formulas.draw(2)
        shape = [formulas.random.choice(formulas.positive) for _ in range(3)]
        rejoined = flattened(unflattened(index, shape), shape)
        for point, sizes in formulas.points():
            assert value(rejoined, point, sizes) == meaning(point, sizes), (index, shape, point, sizes)


@run_time_or_not
@pytest.mark.parametrize("seed", SEEDS)
def test_a_guard_holds_exactly_where_its_conditions_do(seed, run_time):
    def holds(guard, point, sizes):
        return all(value(condition, point, sizes) >= 0 for condition in guard.conditions)

    for formulas in rounds(seed, run_time, 100):
        drawn = [(*formulas.draw(2), formulas.random.choice(formulas.signed)) for _ in range(4)]
        conditions = [index - shift for index, _, shift in drawn]
        tested, known = Guard.of(conditions[:2]), Guard.of(conditions[2:])
        for point, sizes in formulas.points():
            truths = [meaning(point, sizes) >= value_of(shift, sizes) for _, meaning, shift in drawn]
            assert holds(tested, point, sizes) == all(truths[:2]), (conditions, point, sizes)
            assert holds(tested & known, point, sizes) == all(truths)
            if all(truths[2:]):
                assert holds(tested.given(known), point, sizes) == all(truths[:2]), (tested, known, point, sizes)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stride_is_the_step_of_the_value(seed):
    for formulas in rounds(seed, False, 100):
        index, meaning = formulas.draw()
        for (point, sizes), var in itertools.product(formulas.points(4), formulas.variables):
            if (stride := index.stride(var)) is not None and point[var] > 0:
                assert meaning(point, sizes) - meaning(point | {var: point[var] - 1}, sizes) == stride


@run_time_or_not
@pytest.mark.parametrize("seed", SEEDS)
def test_printed_indices_and_guards_are_python_with_the_same_value(seed, run_time):
    for formulas in rounds(seed, run_time, 50):
        index, meaning = formulas.draw()
        text, condition = Printer().index(index), Printer().guard(Guard.of([index - 2]))
        for point, sizes in formulas.points(4):
            names = {thing.name: number for thing, number in (point | sizes).items()}
            assert eval(text, names) == meaning(point, sizes), text
            assert eval(condition, names) == (meaning(point, sizes) >= 2), condition


def draw_size(chance, depth):
    if depth == 0:
        leaf = chance.choice([n, m, n, m, 1, 2, 3, -1, -4])
        return leaf, lambda sizes: value_of(leaf, sizes)
    left, on_left = draw_size(chance, depth - 1)
    op = chance.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if op in (operator.floordiv, operator.mod):
        divisor = chance.choice([2, 3, 4, -2, n, n + 1, m + 2, 2 * n])
        return op(left, divisor), lambda sizes: op(on_left(sizes), value_of(divisor, sizes))
    right, on_right = draw_size(chance, chance.randrange(depth))
    return op(left, right), lambda sizes: op(on_left(sizes), on_right(sizes))


@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_have_the_value_of_their_formula_and_stay_within_their_bounds(seed):
    chance = random.Random(seed)
    for _ in range(40):
        size, meaning = draw_size(chance, 3)
        divisor = chance.choice([2, n, n + 1, 2 * n * m + 3])
        quotient, remainder = divide(size, divisor)
        assert quotient * divisor + remainder == size
        for sizes in ALL_SIZES:
            assert value_of(size, sizes) == meaning(sizes), (size, sizes)
            assert least(size) <= meaning(sizes) <= greatest(size), (size, sizes)


def test_the_facts_that_tiling_needs_are_proved():
    tiles = ceil_div(n, 4)
    assert at_most(n, tiles * 4)
    assert at_most(tiles * 4, n + 3)
    assert not at_most(tiles * 4, n + 2)
    outer, inner = Var("outer", m + 1), Var("inner", n)
    position = outer.index * n + inner.index
    assert (position // n, position % n) == (outer.index, inner.index)
    assert position.within((m + 1) * n)


def test_anonymous_text_depends_on_structure_alone():
    def text(first, second, size, scale):
        return Printer(anonymous=True).index(
            Var(first, 5).index * Size.of(Dim(size, 1, 9)) + Var(second, 3).index * scale
        )

    assert text("i", "j", "seq", 2) == text("row", "column", "length", 2) != text("i", "j", "seq", 3)


def test_an_unpickled_index_finds_its_own_digits():
    var = Var("i", 100)
    copied_var, copied = pickle.loads(pickle.dumps((var, var.index // 7 % 3 + 1)))
    assert copied == copied_var.index // 7 % 3 + 1
    assert copied != Index.of(var) // 7 % 3 + 1
