"""Choosing the network whose widths are searched: by compound scaling, or from cells."""
