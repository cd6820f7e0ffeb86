"""The token store: its format, how it is written, and the cache of stores."""
