"""Time to a loss: `python -m benchmarks.recipes`. docs/recipes.md has the method."""
