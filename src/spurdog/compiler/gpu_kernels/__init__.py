"""The kernel set for every GPU. It needs only 32-bit integers and floats, and 16 KiB of shared memory."""
