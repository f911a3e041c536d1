"""Models as plugins describe them, and their weights, preprocessing and layers."""
