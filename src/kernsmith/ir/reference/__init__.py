"""The reference evaluator: unscheduled nodes run with NumPy. It shares nothing with lowering, so it is the oracle."""

from kernsmith.ir.reference.graphs import evaluate, fold, fold_into, sample
from kernsmith.ir.reference.samples import Sample

__all__ = ["Sample", "evaluate", "fold", "fold_into", "sample"]
