"""Time to a loss: `python -m benchmarks.recipes`. docs/results.md has the method."""
