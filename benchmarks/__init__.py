"""Compares kernsmith with its peers. Run `python -m benchmarks --help` in the source folder."""
