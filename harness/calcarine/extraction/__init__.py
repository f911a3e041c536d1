"""From a model and images to one cached representation per layer."""
