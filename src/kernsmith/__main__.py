"""`python -m kernsmith` is the `kernsmith` command."""

from kernsmith.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
