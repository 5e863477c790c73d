"""Latency: timing networks in a runtime, and profiles that predict it for any widths."""
