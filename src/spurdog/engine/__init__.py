"""Continuous batching over a paged cache. It knows no device, tokenizer or protocol."""
