"""Read files and datasets as documents.

`discovery` finds the files that a source names, `files` chooses a reader by each file's extension, and `sources` joins
their documents. A new file format is a function that yields `records.Record`s, and an entry in `files`.
"""
