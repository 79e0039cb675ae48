"""Tensors, and the scalar expressions that define their elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

from kernsmith.ir.dtype import DType
from kernsmith.ir.guard import ALWAYS, Guard
from kernsmith.ir.index import Digit, Index, Part, Structural, Substitution, Var, linear
from kernsmith.ir.size import Extent, product


class Memory(Enum):
    """Where a tensor lives. All but GLOBAL belong to one parallel work item or GPU block."""

    GLOBAL = "global"
    SHARED = "shared"  # A GPU block's shared memory, or a CPU thread's scratch area.
    REGISTER = "register"
    CLUSTER = "cluster"  # Made only by lowering: shared memory whose first axis runs over the blocks of a cluster.


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense row-major array. Two tensors are the same only if they are one object."""

    name: str
    shape: tuple[Extent, ...]
    dtype: DType
    memory: Memory = Memory.GLOBAL
    swizzle: int = 0  # The row length in bytes within which 16-byte chunks are permuted to spread over banks.

    @property
    def size(self) -> Extent:
        return product(self.shape)


class Op(Enum):
    """An element function. Each agrees with NumPy's, NaN included; a float function has its C name as its value.

    Integers wrap, and their division and remainder by zero give zero. A cast from float to integer truncates and
    saturates, and NaN becomes zero. Operands have one type, except for the condition of SELECT.
    """

    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"  # On integers it truncates, as in C.
    REM = "fmod"  # Takes the sign of the dividend.
    FLOORDIV = "//"
    MOD = "%"  # Takes the sign of the divisor.
    MIN = "minimum"
    MAX = "maximum"
    POW = "pow"  # Floats only.
    FMA = "fma"
    NEG = "negative"
    ABS = "fabs"
    LT = "<"
    LE = "<="
    EQ = "=="
    NE = "!="
    AND = "&"
    OR = "|"
    XOR = "^"
    NOT = "invert"
    SHL = "<<"
    SHR = ">>"
    SELECT = "where"
    CAST = "cast"
    BITCAST = "bitcast"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "rint"
    SQRT = "sqrt"
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ASINH = "asinh"
    ACOSH = "acosh"
    ATANH = "atanh"


COMPARISONS = frozenset((Op.LT, Op.LE, Op.EQ, Op.NE))
_MOST_FACTORS = 32
Number: TypeAlias = bool | int | float


class Expr(Structural):
    """A scalar. Evaluating one never faults, so both sides of a SELECT may be computed."""

    dtype: DType

    @property
    def indices_used(self) -> tuple[Index, ...]:
        """Every index that this node holds directly."""
        return ()

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The expressions directly below this one, those inside gathered indices included."""
        return tuple(digit.value for index in self.indices_used for digit in gathers(index))

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[part.variables for part in self.children], *[i.variables for i in self.indices_used])

    def __repr__(self) -> str:
        from kernsmith.ir.printer import Printer

        return Printer().expr(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: Number
    dtype: DType

    def _key(self) -> tuple[Any, ...]:
        # By text, so that NaN equals itself and the two zeros differ.
        return repr(float(self.value) if self.dtype.is_float else int(self.value)), self.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Operand(Expr):
    """A numbered hole, in a reducer's rule."""

    position: int
    dtype: DType


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    index: Index
    dtype = DType.INT64

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Holds(Expr):
    guard: Guard
    dtype = DType.BOOL

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return self.guard.conditions


@dataclass(frozen=True, eq=False, repr=False)
class Read(Expr):
    """An element where the guard holds, and `fill` without any load elsewhere. Build one with `read`."""

    tensor: Tensor
    indices: tuple[Index, ...]
    guard: Guard = ALWAYS
    fill: Number = 0

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return self.indices + self.guard.conditions


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """An element function of its arguments. Build one with `apply`, `select` or `cast`."""

    op: Op
    args: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Expr):
    """Made only by lowering: `total` plus an atom's sum of products, whose terms start at two elements."""

    atom: str
    total: Expr
    first: Expr
    second: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.total.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.total, self.first, self.second


@dataclass(frozen=True, eq=False)
class Gathered(Structural, Digit):
    """An int64 value used as an index, clamped to `range(extent)`. Build one with `gathered`.

    `checked` says that a value out of range is the caller's mistake, to be reported where the device can.
    """

    value: Expr
    extent: Extent
    checked: bool = False

    def __post_init__(self) -> None:
        self._describe(self.value.variables, 0, self.extent - 1)

    def substituted(self, values: Substitution) -> Index:
        return gathered(substituted(self.value, values), self.extent, self.checked)


def gathered(value: Expr, extent: Extent, checked: bool = False) -> Index:
    match value:
        case IndexValue(index) if index.within(extent):
            return index
        case Const(int(position)) if Index.of(position).within(extent):
            return Index.of(position)
    return Index({Gathered(cast(value, DType.INT64), extent, checked): 1}, 0)


def gathers(index: Index) -> Iterator[Gathered]:
    """The gathered digits of an index."""
    for digit in index.terms:
        if isinstance(digit, Gathered):
            yield digit
        elif isinstance(digit, Part):
            yield from gathers(digit.form)


def read(tensor: Tensor, indices: Sequence[Index], guard: Guard = ALWAYS, fill: Number = 0) -> Expr:
    """A read that cannot leave its tensor: the bounds that are not proved join its guard."""
    return _guarded(tensor, tuple(indices), guard & Guard.inside(indices, tensor.shape), fill)


def _guarded(tensor: Tensor, indices: tuple[Index, ...], guard: Guard, fill: Number) -> Expr:
    if guard.never:
        return Const(fill, tensor.dtype)
    return Read(tensor, indices) if guard.always else Read(tensor, indices, guard, fill)


def holds(guard: Guard) -> Expr:
    return Const(guard.always, DType.BOOL) if guard.always or guard.never else Holds(guard)


def index_value(index: Index) -> Expr:
    return IndexValue(index) if index.constant is None else Const(index.constant, DType.INT64)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Apply(Op.CAST, (value,), dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    match condition, then, otherwise:
        case Const(value), _, _:
            return then if value else otherwise
        case Holds(guard), Read(tensor, indices, inner, fill), Const(value) if (
            fill == value or inner.given(guard).always
        ):
            return _guarded(tensor, indices, guard & inner, value)
    return Apply(Op.SELECT, (condition, then, otherwise), then.dtype)


def apply(op: Op, *args: Expr) -> Expr:
    """`op` of arguments of one type. Conditions on indices stay guards."""
    if op is Op.SELECT:
        return select(*args)
    if op is Op.AND or op is Op.NOT or op is Op.OR:
        match op, args:
            case Op.AND, (Holds(first), Holds(second)):
                return holds(first & second)
            case Op.NOT, (Holds(Guard((condition,))),):
                return holds(Guard.of([-1 - condition]))
            case Op.NOT, (Const(value, DType.BOOL),):
                return Const(not value, DType.BOOL)
            case _, (Const(value, DType.BOOL) as known, other) | (other, Const(value, DType.BOOL) as known):
                return other if bool(value) == (op is Op.AND) else known
    return Apply(op, args, DType.BOOL if op in COMPARISONS else args[0].dtype)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, a node before its children, left to right."""
    seen: set[Expr] = set()
    stack = list(reversed(roots))
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack.extend(reversed(node.children))


def reads(*roots: Expr) -> list[Read]:
    return [node for node in walk(*roots) if isinstance(node, Read)]


def rebuilt(node: Expr, on_expr: Callable[[Expr], Expr], on_index: Callable[[Index], Index]) -> Expr:
    """The node with its arguments and indices mapped, and whatever they now decide folded."""
    match node:
        case Read(tensor, indices, guard, fill):
            guard = guard if guard.always else Guard.of(map(on_index, guard.conditions))
            return _guarded(tensor, tuple(map(on_index, indices)), guard, fill)
        case Apply(Op.CAST | Op.BITCAST as op, (value,), dtype):
            return Apply(op, (on_expr(value),), dtype)
        case Apply(Op.SELECT, (condition, then, otherwise)):
            if isinstance(condition := on_expr(condition), Const):
                return on_expr(then if condition.value else otherwise)
            return select(condition, on_expr(then), on_expr(otherwise))
        case Apply(op, args):
            return apply(op, *map(on_expr, args))
        case Holds(guard):
            return holds(Guard.of(map(on_index, guard.conditions)))
        case IndexValue(index):
            return index_value(on_index(index))
        case Dot(atom):
            return Dot(atom, *map(on_expr, node.children))
    return node


def substituted(root: Expr, values: Substitution) -> Expr:
    """The expression with indices in place of variables. Where one can leave its variable's range, see `made_safe`."""
    done: dict[int, Expr] = {}

    def on_index(index: Index) -> Index:
        return index.substituted(values)

    def on_expr(node: Expr) -> Expr:
        if node.variables.isdisjoint(values):
            return node
        if id(node) not in done:
            done[id(node)] = rebuilt(node, on_expr, on_index)
        return done[id(node)]

    return on_expr(root)


class Rewriter:
    """Applies a rule to every node, children first, through gathered indices too. Shared nodes stay shared."""

    def __init__(self, rule: Callable[[Expr], Expr]) -> None:
        self._rule = rule
        self._done: dict[Expr, Expr] = {}

    def __call__(self, node: Expr) -> Expr:
        if (result := self._done.get(node)) is None:
            result = self._done[node] = self._rule(rebuilt(node, self, self.index) if node.children else node)
        return result

    def index(self, index: Index) -> Index:
        if not any(gathers(index)):
            return index
        return linear([(self._digit(digit), c) for digit, c in index.terms.items()], index.offset)

    def guard(self, guard: Guard) -> Guard:
        conditions = tuple(map(self.index, guard.conditions))
        return guard if conditions == guard.conditions else Guard.of(conditions)

    def _digit(self, digit: Digit) -> Index | Digit:
        match digit:
            case Gathered(value, extent, checked):
                return gathered(self(value), extent, checked)
            case Part(form):
                return digit.of(self.index(form))
        return digit


def replacing_reads(rule: Callable[[Read], Expr]) -> Rewriter:
    return Rewriter(lambda node: rule(node) if isinstance(node, Read) else node)


def filled(root: Expr, operand: Callable[[int], Expr]) -> Expr:
    """The expression with a value in each of its numbered holes."""
    return Rewriter(lambda node: operand(node.position) if isinstance(node, Operand) else node)(root)


def made_safe(root: Expr, guard: Guard = ALWAYS) -> Expr:
    """The expression with every read kept inside its tensor, and skipped where `guard` fails."""
    return replacing_reads(lambda r: read(r.tensor, r.indices, r.guard & guard, r.fill))(root)


def unwidened(value: Expr) -> Expr:
    """The value under any casts that lose nothing."""
    while isinstance(value, Apply) and value.op is Op.CAST and value.dtype.holds(value.args[0].dtype):
        value = value.args[0]
    return value


def without_float_casts(value: Expr) -> Expr:
    """The value under any casts between float types, whether or not they round."""
    while isinstance(value, Apply) and value.op is Op.CAST and value.dtype.is_float and value.args[0].dtype.is_float:
        value = value.args[0]
    return value


def halves(value: Expr) -> tuple[Expr, Expr] | None:
    """The two sides of a product, looking through the widening of a whole product."""
    match value:
        case Apply(Op.MUL, (left, right)):
            return left, right
        case Apply(Op.CAST, (Apply(Op.MUL, (left, right)) as inner,), dtype) if inner.dtype.arithmetic is dtype:
            return cast(left, dtype), cast(right, dtype)
    return None


def factors(value: Expr) -> list[Expr]:
    """The operands of a product, however it is bracketed. Repeated squaring has too many: some stay products."""
    found: list[Expr] = []
    pending = [value]
    while pending:
        if (sides := halves(factor := pending.pop())) and len(found) + len(pending) < _MOST_FACTORS:
            pending += reversed(sides)
        else:
            found.append(factor)
    return found
