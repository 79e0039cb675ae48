"""Spaces: how each kind of task may be scheduled, with a default from a model of the hardware."""

from kernsmith.schedule import Schedule
from kernsmith.spaces.cpu import cpu_space
from kernsmith.spaces.gpu import gpu_space
from kernsmith.spaces.groups import inline_maps
from kernsmith.targets.hardware import Cpu

__all__ = ["default_space"]


def default_space(schedule: Schedule) -> None:
    """Schedule any task for its target."""
    inline_maps(schedule)
    if isinstance(hardware := schedule.target.hardware, Cpu):
        cpu_space(schedule, hardware)
    else:
        gpu_space(schedule, hardware)
