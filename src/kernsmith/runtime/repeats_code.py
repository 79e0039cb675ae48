"""Generates the built-in function that checks arrays and tensors against known forms, and runs a launch list."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from kernsmith.runtime.memory import FREE_REFERENCES
from kernsmith.runtime.pool_code import run
from kernsmith.runtime.records import Call, NumpyArray
from kernsmith.runtime.repeats_records import DLPACK_CPU, DlExchange, DlManaged, DlTensor, Form, Forms, Torch
from kernsmith.runtime.words import WORD_BYTES, Code, Variable, Word

_DENSE = 0x0001 | 0x0100  # NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED.
_DLPACK_1_0 = 1  # In this version, a tensor without strides is dense.


def _shape(form: Word) -> Word:
    return form + ctypes.sizeof(Form)


@contextmanager
def _each_form(code: Code, cursor: Variable, count: Word) -> Iterator[tuple[Word, Word]]:
    """The positions and addresses of the next forms."""
    with code.counting(0, count) as position:
        yield position, (form := cursor.get())
        cursor.set(_shape(form).item(form[Form.rank]))


def _array_data(code: Code, form: Word, array: Word) -> Word:
    """The address of a dense array of this form, or else null."""
    is_dense = (array[NumpyArray.flags] & _DENSE).equals(_DENSE)
    has_rank = array[NumpyArray.rank].as_int.equals(form[Form.rank])
    code.require(is_dense & has_rank & array[NumpyArray.dtype].equals(form[Form.dtype]), 0)
    with code.counting(0, form[Form.rank]) as axis:
        code.require(array[NumpyArray.shape].item(axis).load().equals(_shape(form).item(axis).load()), 0)
    return array[NumpyArray.data]


def _tensor_data(code: Code, form: Word, tensor: Word, torch: Word) -> Word:
    """The same for any other object, which must be a plain tensor on the CPU."""
    kind, described = tensor[NumpyArray.type], code.variable(0, ctypes.sizeof(DlTensor) // WORD_BYTES).address
    code.require(kind.equals(torch[Torch.tensor_type]) | kind.equals(torch[Torch.parameter_type]), 0)
    # DLPack does not tell of a negation that is yet to be applied.
    negated = code.library("PyObject_CallOneArg", torch[Torch.is_neg], tensor)
    code.library("Py_DecRef", negated)
    with code.when(negated.equals(0)):
        code.library("PyErr_Clear")
        code.leave()
    with code.when(torch[Torch.exchange][DlExchange.describe](tensor, described).as_int):
        code.library("PyErr_Clear")  # It has no plain memory, or no one shape.
        code.leave()
    is_here = described[DlTensor.device].as_int.equals(DLPACK_CPU) & negated.equals(code.symbol("_Py_FalseStruct"))
    code.require(is_here & described[DlTensor.kind].equals(form[Form.kind]), 0)
    step = code.variable(1)
    with code.counting(0, form[Form.rank]) as count:
        axis = form[Form.rank] - count - 1
        length, stride = (described[field].item(axis).load() for field in (DlTensor.shape, DlTensor.strides))
        code.require(length.equals(_shape(form).item(axis).load()) & (stride.equals(step.get()) | length.equals(1)), 0)
        step.set(step.get() * length)
    data = described[DlTensor.data] + described[DlTensor.byte_offset]
    return (data % form[Form.alignment]).choose(0, data)


def _release(code: Code, managed: Word) -> None:
    """Any thread may drop a tensor's memory, even once Python has ended."""
    with code.when(code.library("Py_IsInitialized").as_int):
        state = code.library("PyGILState_Ensure")
        code.library("Py_DecRef", managed[DlManaged.owner])
        code.library("PyGILState_Release", state)
    code.library("free", managed)


def _as_tensor(code: Code, form: Word, array: Word, torch: Word) -> Word:
    """A tensor that takes over a reference to the array, sooner than `torch.from_numpy` would. Null on an error."""
    managed, made = code.library("calloc", 1, ctypes.sizeof(DlManaged)), code.variable(0)
    with code.when(managed.equals(0)):
        code.leave(code.library("PyErr_NoMemory"))
    managed[DlManaged.version], managed[DlManaged.owner] = _DLPACK_1_0, array
    managed[DlManaged.release] = code.address_of(_release)
    tensor = managed.field(DlManaged.tensor)
    tensor[DlTensor.data], tensor[DlTensor.shape] = array[NumpyArray.data], array[NumpyArray.shape]
    tensor[DlTensor.device], tensor[DlTensor.kind] = DLPACK_CPU, form[Form.kind]
    torch[Torch.exchange][DlExchange.adopt](managed, made.address)
    return made.get()


def _free_array(code: Code, form: Word) -> int:
    """An array of this form that its recycler keeps and the caller no longer uses, or else null."""
    with code.counting(0, code.library("PyList_Size", form[Form.kept])) as position:
        array = code.library("PyTuple_GetItem", code.library("PyList_GetItem", form[Form.kept], position), 0)
        references = array[NumpyArray.base].load().as_int
        with code.when(references.equals(FREE_REFERENCES)), code.when(code.call(_array_data, form, array)):
            code.leave(array)
    return 0


def _output(code: Code, forms: Word, form: Word, as_tensor: Word) -> Word:
    """A new view of the array that a result was written to. Null on an error."""
    view = code.library("PyObject_CallOneArg", forms[Forms.view], form[Form.taken])
    with code.when(view), code.when(as_tensor):
        code.leave(code.call(_as_tensor, form, view, forms[Forms.torch]))
    return view


def run_arrays(code: Code, holder: Word, arguments: Word) -> Word:
    """A `METH_O` function, whose `self` is an array that holds the `Forms`. Python goes on while kernels run."""
    forms = holder[NumpyArray.data]
    inputs, outputs, row = forms[Forms.inputs], forms[Forms.outputs], forms[Forms.call][Call.rows]

    def require(condition: Word) -> None:
        with code.when(condition.equals(0)):
            code.library("Py_IncRef", none := code.symbol("_Py_NoneStruct"))
            code.leave(none)

    require(code.library("PyTuple_Size", arguments).equals(inputs))
    cursor, has_tensors = code.variable(forms + ctypes.sizeof(Forms)), code.variable(0)
    with _each_form(code, cursor, inputs) as (position, form):
        argument, slot = code.library("PyTuple_GetItem", arguments, position), row.item(position)
        with code.when(is_array := argument[NumpyArray.type].equals(forms[Forms.array_type])):
            slot.store(code.call(_array_data, form, argument))
        with code.when(is_array.equals(0)):
            slot.store(code.call(_tensor_data, form, argument, forms[Forms.torch]))
            has_tensors.set(1)
        require(slot.load())
    first_result = cursor.get()
    with _each_form(code, cursor, forms[Forms.results]) as (position, form):
        require(array := code.call(_free_array, form))
        form[Form.taken] = array
        row.item(inputs + position).store(array[NumpyArray.data])

    thread = code.library("PyEval_SaveThread")
    code.call(run, forms[Forms.call])
    code.library("PyEval_RestoreThread", thread)

    # The results after the outputs are flags, of checks that failed.
    cursor.set(first_result)
    with _each_form(code, cursor, forms[Forms.results]) as (position, form):
        with code.counting(0, (position < outputs).choose(0, form[Form.size])) as byte:
            require((form[Form.taken][NumpyArray.data] + byte).load_byte().equals(0))
    with code.when(outputs.equals(1)):
        code.leave(code.call(_output, forms, first_result, has_tensors.get()))
    code.require(returned := code.library("PyTuple_New", outputs), 0)
    cursor.set(first_result)
    with _each_form(code, cursor, outputs) as (position, form):
        with code.when((output := code.call(_output, forms, form, has_tensors.get())).equals(0)):
            code.library("Py_DecRef", returned)
            code.leave()
        code.library("PyTuple_SetItem", returned, position, output)
    return returned
