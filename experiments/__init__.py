"""Benchmarks and studies. Each module is one command: `python -m experiments.NAME --help`."""
