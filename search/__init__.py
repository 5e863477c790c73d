"""Strategies over a discrete space under named costs. Knows no network. Internal to CafeNet."""
