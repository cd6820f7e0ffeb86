"""From the sources that a user names to documents: plain text, JSON, CSV, Parquet and TFDS."""
