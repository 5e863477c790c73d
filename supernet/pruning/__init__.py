"""Judge a trained model's channels, and repair its layers after a cut."""
