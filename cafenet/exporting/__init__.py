"""Networks outside their run: writing them, and measuring them on data."""
