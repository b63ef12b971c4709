"""Runs programs of Triton kernels, whose steps are recorded command buffers. See `core.recording`."""
