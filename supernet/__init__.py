"""Turns an ordinary module into a supernet. Internal to CafeNet; docs/architecture.md is the map."""
