"""Prints expressions, and the stores that hold them. A vector store is computed lane by lane between wide accesses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kernsmith.emit.c.indices import Indices
from kernsmith.emit.c.memory import Buffers, run_length
from kernsmith.emit.c.operations import constant, operation
from kernsmith.emit.c.writer import Writer
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Expr, Holds, IndexValue, Op, Read, Tensor, walk
from kernsmith.ir.index import Index, Var
from kernsmith.ir.kernel import Store
from kernsmith.ir.size import greatest
from kernsmith.targets.atoms import WORD

MAX_INLINE = 120  # Characters, beyond which a value gets a name: compilers limit the depth of brackets.


class Values:
    """Prints the expressions of one statement at a time, each shared part once."""

    def __init__(self, writer: Writer, buffers: type[Buffers]) -> None:
        self._writer = writer
        self.indices = Indices(writer, self.value)
        self.buffers = buffers(writer, self.indices)
        self._lane: Var | None = None
        self._number = 0
        self._texts: dict[tuple[Expr, int], str] = {}
        self._words: dict[Read, list[str]] = {}
        self._uses: Counter[Expr] = Counter()

    def start(self, roots: Sequence[Expr] = (), lane: Var | None = None) -> None:
        """Begin a statement, for which nothing that was loaded before holds."""
        self._texts, self._words, self._lane = {}, {}, lane
        self._uses = Counter([*roots, *(child for node in walk(*roots) for child in node.children)])

    def _at(self, number: int) -> None:
        self._number = number
        if self._lane is not None:
            self.indices.names[self._lane] = constant(self._writer, number, DType.INT32)

    def value(self, node: Expr) -> str:
        varies = self._lane in node.variables
        if (key := (node, self._number if varies else -1)) not in self._texts:
            text = self._computed(node)
            shared = self._uses[node] > 1 or (self._lane is not None and not varies)
            if not isinstance(node, Const) and (shared or len(text) > MAX_INLINE):
                text = self._writer.named(self._writer.type(node.dtype), text)
            self._texts[key] = text
        return self._texts[key]

    def integer(self, node: Expr) -> str:
        """An index is left as narrow as it is."""
        return self.indices.index(node.index) if isinstance(node, IndexValue) else self.value(node)

    def _computed(self, node: Expr) -> str:
        match node:
            case Const(number, dtype):
                return constant(self._writer, number, dtype)
            case Apply(Op.EXP, (power,), DType.FLOAT32) if self._writer.rough:
                scaled = isinstance(power, Apply) and power.op is Op.MUL and isinstance(power.args[1], Const)
                parts = power.children if scaled else (power, Const(1, power.dtype))
                return f"rough_exp({', '.join(map(self.value, parts))})"
            case Apply(_, args):
                return operation(self._writer, node, [self.value(arg) for arg in args])
            case Holds(guard):
                return f"({self.indices.guard(guard)})"
            case IndexValue(index):
                return self._writer.converted(f"({self.indices.index(index)})", DType.INT32, DType.INT64)
            case Read(tensor, (address,), guard, fill):
                if words := self._loaded(node):
                    word, shift = divmod(self._number * node.dtype.bits, 8 * WORD)
                    return self.buffers.unpacked(words[word], str(shift), node.dtype)
                return self.buffers.guarded(tensor, address, guard, constant(self._writer, fill, node.dtype))
        raise TypeError(f"no text for {node!r}")

    def _loaded(self, access: Read) -> list[str]:
        """The words that hold all lanes of a read, if it can be made by words."""
        lane, (address,) = self._lane, access.indices
        if access not in self._words:
            self._words[access] = []
            if lane and (run := run_length(access.tensor, address, lane)):
                for first in range(0, greatest(lane.extent), run):
                    part = Var(lane.name, run)
                    places = {lane: part.index + first}
                    piece = replace(
                        access, indices=(address.substituted(places),), guard=access.guard.substituted(places)
                    )
                    self._words[access] += self.buffers.load_words(piece, part)
        return self._words[access]

    def store(self, store: Store) -> None:
        self.start(store.values, store.lane)
        pairs = list(zip(store.buffers, store.values, strict=True))
        alone = store.lane is None and len(pairs) == 1
        lines = [line for tensor, value in pairs for line in self._stores(store, tensor, value, alone)]
        for line in lines:
            self._writer.line(line)

    def _stores(self, store: Store, tensor: Tensor, value: Expr, alone: bool) -> list[str]:
        """The lines that store one value. They come after all that they load, unless the store is `alone`."""
        lane, writer = store.lane, self._writer
        lanes = greatest(lane.extent) if lane else 1
        if lane and store.mask.always and (run := run_length(tensor, store.address, lane)):
            each = WORD // tensor.dtype.bytes
            words = self._loaded(value) if isinstance(value, Read) else []
            words = words or [
                writer.named("uint", self._word(value, range(n, n + each))) for n in range(0, lanes, each)
            ]
            return [
                self.buffers.store_words(
                    tensor, store.address.substituted({lane: Index.of(n)}), words[n // each : (n + run) // each]
                )
                for n in range(0, lanes, run)
            ]
        lines = []
        for number in range(lanes):
            self._at(number)
            text = self.value(value) if alone else writer.named(writer.type(value.dtype), self.value(value))
            test = "" if store.mask.always else self.indices.guard(store.mask)
            statement = self.buffers.store(tensor, store.address, text)
            lines.append(writer.only_if(test, statement) if test else statement)
        return lines

    def _word(self, value: Expr, numbers: range) -> str:
        narrowed = isinstance(value, Apply) and value.op is Op.CAST and value.dtype is DType.FLOAT16
        texts = []
        for number in numbers:
            self._at(number)
            texts.append(self.value(value.children[0] if narrowed else value))
        return f"to_halves({', '.join(texts)})" if narrowed else self.buffers.packed(texts, value.dtype)
