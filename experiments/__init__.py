"""The commands that give the manual's figures, or check a promise: `python -m experiments.NAME`."""
