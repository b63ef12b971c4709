"""The words that every other layer shares. Standard library and numpy only."""
