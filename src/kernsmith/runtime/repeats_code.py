"""Generates the built-in function that checks NumPy arrays against known forms, and runs a launch list on them."""

from __future__ import annotations

import ctypes

from kernsmith.runtime.pool_code import run
from kernsmith.runtime.records import Call, Form, Forms, NumpyArray
from kernsmith.runtime.words import Code, Word

_DENSE = 0x0001 | 0x0100  # NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED.


def _place_arrays(code: Code, forms: Word, arrays: Word, count: Word) -> int:
    """Whether the arrays have the forms. Their addresses go to the call's row."""
    code.require(count.equals(forms[Forms.count]), 0)
    row = forms[Forms.call][Call.rows].item(forms[Forms.first_slot])
    next_form = code.variable(forms + ctypes.sizeof(Forms))
    with code.counting(0, count) as position:
        array, form = arrays.item(position).load(), next_form.get()
        code.require(array[NumpyArray.type].equals(forms[Forms.array_type]), 0)
        rank, shape = form[Form.rank], form + ctypes.sizeof(Form)
        is_dense = (array[NumpyArray.flags] & _DENSE).equals(_DENSE)
        has_rank = array[NumpyArray.rank].as_int.equals(rank)
        code.require(is_dense & has_rank & array[NumpyArray.dtype].equals(form[Form.dtype]), 0)
        with code.counting(0, rank) as axis:
            code.require(array[NumpyArray.shape].item(axis).load().equals(shape.item(axis).load()), 0)
        row.item(position).store(array[NumpyArray.data])
        next_form.set(shape.item(rank))
    return 1


def run_arrays(code: Code, holder: Word, arrays: Word, count: Word) -> Word:
    """A `METH_FASTCALL` function, whose `self` is an array that holds the `Forms`. Python goes on while kernels run."""
    forms = holder[NumpyArray.data]
    with code.when(placed := code.call(_place_arrays, forms, arrays, count)):
        thread = code.library("PyEval_SaveThread")
        code.call(run, forms[Forms.call])
        code.library("PyEval_RestoreThread", thread)
    return code.library("PyBool_FromLong", placed)
