"""The `kernsmith` command."""

from kernsmith.cli.app import main

__all__ = ["main"]
