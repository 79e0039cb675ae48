"""`T`, `R` and `I`, for writing TVMScript as decorated Python. The source is read, and its body never runs."""

from kernsmith.frontends.script.decorators import Dialect, function, ir_module

T = Dialect(prim_func=function)
R = Dialect(function=function)
I = Dialect(ir_module=ir_module)  # noqa: E741

# For `from kernsmith.script import tir as T`, which differs from TVM's spelling in the package alone.
tir = tirx = T
relax = R
ir = I

__all__ = ["I", "R", "T", "ir", "relax", "tir", "tirx"]
