"""A run's folder: its config, checkpoints, metrics and compressed weights, and loading a model from it."""
