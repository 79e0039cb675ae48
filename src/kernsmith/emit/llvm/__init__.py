"""Prints kernels as LLVM text, with explicit vectors and no reliance on LLVM's loop passes."""

from kernsmith.emit.llvm.function import llvm_module

__all__ = ["llvm_module"]
