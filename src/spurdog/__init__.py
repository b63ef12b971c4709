"""A fast library and server for large language models compiled to IREE VMFBs."""
