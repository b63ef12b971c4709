"""Tensor-core kernels for NVIDIA and AMD, which Triton compiles ahead of time."""
