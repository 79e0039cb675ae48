"""Whole-model passes, and assembling a plan from tasks and their schedules."""

from kernsmith.graph.aliases import with_aliases
from kernsmith.graph.assemble import assemble
from kernsmith.graph.canonical import key_parts, task_key, task_sizes
from kernsmith.graph.linking import task_plan
from kernsmith.graph.partition import Call, Partition, partition, whole

__all__ = [
    "Call",
    "Partition",
    "assemble",
    "key_parts",
    "partition",
    "task_key",
    "task_plan",
    "task_sizes",
    "whole",
    "with_aliases",
]
