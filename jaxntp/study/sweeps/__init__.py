"""`jaxntp sweep`: train many configs over several seeds, and compare them.

Here a `Run` is one config with all its seeds, and a `Cell` is one config at one seed, which has a run folder.
"""
