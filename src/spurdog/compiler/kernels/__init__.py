"""The kernels, written once over the few operations that differ by target."""
