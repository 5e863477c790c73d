"""The run folder and the files in it. docs/runs.md describes the format."""

FORMAT = 2
