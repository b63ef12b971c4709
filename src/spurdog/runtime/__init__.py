"""Devices, their threads, and the executors that run programs on them."""
