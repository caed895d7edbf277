"""The built-in model: one decoder for several families, read from Hugging Face folders."""
