"""The speed benchmark. `python -m experiments.speed --help` lists its parts."""
