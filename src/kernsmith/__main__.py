"""`python -m kernsmith` is the `kernsmith` command."""

from kernsmith.cli import main

raise SystemExit(main())
