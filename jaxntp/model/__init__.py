"""Our decoder, and what any other Linen module must answer to be trained and scored in its place (`interface.py`)."""
