"""llama.cpp's own routes, which editors' plug-ins use."""
