"""The runtime: loads a plan on a device and calls it with the user's arrays."""

from kernsmith.runtime.executable import Executable, load

__all__ = ["Executable", "load"]
