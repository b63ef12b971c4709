"""Shortfin's protocol."""
