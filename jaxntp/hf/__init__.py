"""Loading and exporting models in Hugging Face's format."""
