"""Spaces: how each kind of task may be scheduled, with a default from a model of the hardware."""

from kernsmith.schedule import Schedule


def default_space(schedule: Schedule) -> None:
    """Schedule any task for its target."""
