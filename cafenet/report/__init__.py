"""The self-contained HTML report, and the verdict that the command line shares with it."""
