"""Runs a vision tower, in pieces."""
