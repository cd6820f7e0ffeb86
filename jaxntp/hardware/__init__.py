"""Fit a run to its devices: the mesh, the memory, the attention kernel and the compiler's flags."""
