"""What a network of given widths costs. One FLOP is one multiply-add. Internal to CafeNet."""
