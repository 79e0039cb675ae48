"""Printers from kernels to source text: LLVM for processors, and the C family for GPUs."""
