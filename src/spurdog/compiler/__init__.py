"""Turns a checkpoint into a bundle: packed weights and a program built for this CPU."""
