"""Sweeps, the HTML reports of runs and sweeps, and the chain-of-thought experiments."""
