"""TVMScript, parsed and never executed."""

from kernsmith.frontends.script.modules import from_script

__all__ = ["from_script"]
