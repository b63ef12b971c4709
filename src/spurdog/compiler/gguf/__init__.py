"""Reads llama.cpp's GGUF files: the model's shape, its weights and its tokenizer."""
