"""From a program to an artifact: lower, print, and compile."""

from kernsmith.build.pipeline import assembly, build, source

__all__ = ["assembly", "build", "source"]
