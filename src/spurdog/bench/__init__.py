"""Measures a model, over the public Python API."""
