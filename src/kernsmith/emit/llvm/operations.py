"""Prints element functions."""

from __future__ import annotations

from kernsmith.emit.llvm.writer import Value, Writer, element_of
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Apply, Const, Op, Read

# For floats, signed integers, and unsigned integers or booleans.
INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "sdiv", "udiv"),
    Op.REM: ("frem", "srem", "urem"),
    Op.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NE: ("fcmp une", "icmp ne", "icmp ne"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHL: ("", "shl", "shl"),
    Op.SHR: ("", "ashr", "lshr"),
}
INTRINSICS = {op: op.value for op in (Op.ABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.SQRT)} | {Op.FMA: "fmuladd"}


def operation(writer: Writer, node: Apply, args: list[Value]) -> Value:
    op, source = node.op, node.args[0].dtype
    if op in INSTRUCTIONS:
        return writer.binary(INSTRUCTIONS[op][0 if source.is_float else 1 if source.is_signed else 2], *args)
    match node:
        case Apply(Op.FMA, (Apply(Op.ADD), Apply(Op.ADD), Read())):
            return _accumulated(writer, args)
    if op in INTRINSICS:
        return writer.intrinsic(INTRINSICS[op], *args)
    first = args[0]
    match op:
        case Op.SELECT:
            return writer.select(*args)
        case Op.CAST:
            return writer.converted(_conversion(source, node.dtype), first, element_of(node.dtype))
        case Op.BITCAST:
            return writer.converted("bitcast", first, element_of(node.dtype))
        case Op.NOT:
            return writer.binary("xor", first, Value("-1", first.element))
        case Op.NEG if source.is_float:
            return writer.pure(f"fneg {first}", first.element, first.lanes, first)
        case Op.NEG:
            return writer.binary("sub", Value("0", first.element), first)
        case Op.MIN | Op.MAX if source.is_float:
            return _extreme(writer, node, *args)
        case Op.MIN | Op.MAX:
            return writer.intrinsic(("s" if source.is_signed else "u") + op.name.lower(), *args)
    return _from_libm(writer, op.value + "f" * (source is DType.FLOAT32), writer.alike(*args))


def _accumulated(writer: Writer, args: list[Value]) -> Value:
    """Where both factors die here, LLVM would put the sum in one's register, and then move it back to its own."""
    total = writer.intrinsic("fmuladd", *args)
    writer.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
    for value in (total, *args[:2]):
        writer.line(f"  call void (...) @llvm.fake.use({value})")
    return total


def _conversion(source: DType, target: DType) -> str:
    if source.is_float and target.is_float:
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if target.is_signed else "fptoui"
    if target.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    return "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"


def _extreme(writer: Writer, node: Apply, a: Value, b: Value) -> Value:
    """One vector instruction passes on a NaN in its second operand; a NaN in the first is put back as all ones."""
    known = [isinstance(arg, Const) and arg.value == arg.value for arg in node.args]
    if not known[0]:
        a, b = b, a
    chosen = writer.select(writer.binary("fcmp ogt" if node.op is Op.MAX else "fcmp olt", a, b), a, b)
    if any(known):
        return chosen
    bits = f"i{node.dtype.bits}"
    missing = writer.converted("sext", writer.binary("fcmp uno", a, a), bits)
    return writer.converted(
        "bitcast", writer.binary("or", writer.converted("bitcast", chosen, bits), missing), a.element
    )


def _from_libm(writer: Writer, name: str, args: list[Value]) -> Value:
    results = []
    for lane in range(args[0].lanes or 1):
        scalars = [writer.extracted(arg, lane) for arg in args]
        results.append(writer.effect(writer.call_text(name, scalars[0].type, *scalars), scalars[0].element))
    return writer.gathered(results) if args[0].lanes else results[0]
