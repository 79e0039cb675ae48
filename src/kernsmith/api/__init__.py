"""The entry points that take a module to tasks, to a scheduled module or to an executable."""

from kernsmith.api.compiling import apply_database, compile, extract_tasks
from kernsmith.api.scheduled import ScheduledModule

__all__ = ["ScheduledModule", "apply_database", "compile", "extract_tasks"]
