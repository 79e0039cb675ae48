"""Prints constants and element functions. Each text binds as tightly as a cast does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernsmith.emit.c.writer import Writer, unsigned
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import COMPARISONS, Apply, Const, Holds, Number, Op

# Overflow of a signed type is undefined in C, so these are done in an unsigned one.
WRAPPING = (Op.ADD, Op.SUB, Op.MUL, Op.SHL)
INFIX = {op: op.value for op in (*WRAPPING, Op.DIV, Op.AND, Op.OR, Op.XOR)}


def _bits_of(value: Number, dtype: DType) -> int:
    if not dtype.is_float:
        return int(value) % (1 << dtype.bits)
    with np.errstate(over="ignore"):
        return int(np.array(float(value)).astype(dtype.numpy).view(unsigned(dtype).numpy))


def constant(writer: Writer, value: Number, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    bits, literal = _bits_of(value, dtype), writer.dialect.literals.get(dtype)
    if dtype.is_float and not dtype.is_half:
        rounded = np.array(bits, unsigned(dtype).numpy).view(dtype.numpy)[()]
        if not np.isfinite(rounded):
            return bitcast(writer, f"{bits:#x}u", unsigned(dtype), dtype)
        text = literal.format(value=float(rounded)) if literal else str(rounded) + "f" * (dtype is DType.FLOAT32)
        return f"({text})" if text.startswith("-") else text
    if literal:
        signed = bits - 2**dtype.bits * (bits >= 2 ** (dtype.bits - 1))
        return literal.format(value=signed, low=bits % 2**32, high=bits >> 32)
    return f"({writer.type(dtype)}){bits}u" if dtype is not DType.INT32 or value < 0 else str(bits)


def bitcast(writer: Writer, text: str, source: DType, target: DType) -> str:
    casts, word = writer.dialect.bitcasts, unsigned(source)
    if source is target:
        return text
    for step in ((source, word), (word, target)):
        if step[0] is not step[1]:
            text = casts[step].format(text) if step in casts else writer.converted(text, *step)
    return text


def operation(writer: Writer, node: Apply, args: Sequence[str]) -> str:
    op, source = node.op, node.args[0].dtype
    if writer.dialect.folds_strictly and all(isinstance(arg, Const | Holds) for arg in node.args):
        args = [writer.declared(writer.type(source), args[0]), *args[1:]]
    first = args[0]
    match op:
        case _ if special := writer.dialect.operations.get((op, source)):
            return special.format(*args)
        case Op.SELECT:
            return writer.choice(*args)
        case Op.CAST if DType.FLOAT16 in (source, node.dtype):
            return f"{'from' if source is DType.FLOAT16 else 'to'}_half({first})"
        case Op.CAST:
            return writer.converted(first, source, node.dtype)
        case Op.BITCAST:
            return bitcast(writer, first, source, node.dtype)
        case _ if op in COMPARISONS:
            return f"({first} {op.value} {args[1]})"
        case Op.NOT if source is DType.BOOL:
            return f"!{first}"
    if not source.is_float:
        return writer.converted(f"({_on_integers(writer, op, source, args)})", DType.UINT32, node.dtype)
    if op in INFIX:
        return f"({first} {op.value} {args[1]})"
    if op is Op.NEG:
        return f"(-{first})"
    if op in (Op.MIN, Op.MAX):
        return f"{op.value}_{writer.type(source)}({', '.join(args)})"
    return f"{op.value}{writer.dialect.float_suffix * (source is DType.FLOAT32)}({', '.join(args)})"


def _on_integers(writer: Writer, op: Op, dtype: DType, args: Sequence[str]) -> str:
    natural = [writer.cast("uint64" if dtype.bits == 64 else "uint", arg) for arg in args]
    match op:
        case Op.NOT:
            return f"~{args[0]}"
        case Op.NEG:
            return f"0 - {natural[0]}"
        case Op.REM:
            return " % ".join(args)
        case Op.FMA:
            return "{} * {} + {}".format(*natural)
        case Op.SHR:
            return f"{args[0]} >> {writer.dialect.shift_count.format(args[1])}"
        case Op.MIN | Op.MAX:
            a, b = (writer.named(writer.type(dtype), arg) for arg in args)
            return writer.choice(f"{a} {'<' if op is Op.MIN else '>'} {b}", a, b)
    return f" {INFIX[op]} ".join(natural if op in WRAPPING else args)
