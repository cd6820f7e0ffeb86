"""Proved statements about a model's loss. Start with one of four functions, each at the top of its file.

- `own_weights.certify_own_weights`: an interval from one pass over held-out text
- `comparison.compare_models`: an interval for the difference between two models
- `compression.certify_compression`: bounds from training text alone, written into a bundle
- `verification.verify_bundle`: recomputes a bundle's figures

They find their text in `held_out`, score it in `measurement`, and get their figures from `intervals` and
`compression_bounds`, under `assumptions` and one of the `protocols`. `headline` and `sentences` put those into words.
In a job of many hosts, every host makes the same calls.
"""
