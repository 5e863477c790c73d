"""Recipes: their schema, their defaults, and the bundled TOML files."""
