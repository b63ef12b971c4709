"""A small language for writing IREE programs in Python: expressions in, MLIR text out."""
