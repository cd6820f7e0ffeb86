"""The kinds of tokenizer, and how one is found or trained."""
