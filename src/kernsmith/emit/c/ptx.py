"""Prints an atom's instruction as CUDA's inline assembly."""

from __future__ import annotations

from kernsmith.emit.c.stores import Values
from kernsmith.ir.dtype import DType
from kernsmith.ir.expr import Const, Expr, Memory, Read
from kernsmith.ir.kernel import Instruction, Role

CONSTRAINTS = {Role.READ: "", Role.WRITTEN: "=", Role.UPDATED: "+"}


def inline_ptx(instruction: Instruction, values: Values) -> str:
    outputs: list[str] = []
    inputs: list[str] = []
    for role, operand in zip(instruction.roles, instruction.operands, strict=True):
        (outputs if role in (Role.WRITTEN, Role.UPDATED) else inputs).append(_operand(role, operand, values))
    return f'asm volatile("{instruction.text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'


def _operand(role: Role, operand: Expr, values: Values) -> str:
    if role is Role.INTEGER:
        return f'"r"((int)({values.integer(operand)}))'
    if isinstance(operand, Const):
        return f'"l"(&map{operand.value})'
    assert isinstance(operand, Read)
    place = values.buffers.place(operand.tensor, operand.indices[0])
    if role is Role.READ and operand.dtype is DType.FLOAT32:
        return f'"r"(__float_as_uint({place}))'
    if role is not Role.ADDRESS:
        return f'"{CONSTRAINTS[role]}{"f" if operand.dtype is DType.FLOAT32 else "r"}"({place})'
    if operand.tensor.memory is Memory.GLOBAL:
        return f'"l"(&{place})'
    return f'"r"((uint)__cvta_generic_to_shared(&{place}))'
