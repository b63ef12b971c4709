"""HTTP, over the public Python API. `exchange` runs a request; a protocol only translates."""
