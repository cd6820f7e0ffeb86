"""Measurements of a finished model for the theory: `jaxntp bound` and `jaxntp audit`."""
