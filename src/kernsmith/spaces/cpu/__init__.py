"""The spaces for processors."""

from kernsmith.schedule import Schedule
from kernsmith.targets.hardware import Cpu


def cpu_space(schedule: Schedule, cpu: Cpu) -> None:
    """Schedule every group of stages."""
