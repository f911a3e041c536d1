"""From choices of models, datasets and metrics to stored cells."""
