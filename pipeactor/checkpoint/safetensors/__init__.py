"""Reading and writing weights as safetensors, in the folders that Hugging Face's libraries use."""
