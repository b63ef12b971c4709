"""The kernels. Only the processes that compile or interpret them import this package, since it needs Triton.

A row's bits never depend on its neighbours, or on the tile that it falls in. Float fusion is off, so each
fma is one that is written here. Arguments are in IREE's order: pointers, then i32, then constants.
"""
