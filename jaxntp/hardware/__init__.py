"""Fitting a run to its devices: their mesh, memory, attention kernel and compiler flags, and published facts."""
