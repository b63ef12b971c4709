"""vLLM's routes for LoRA adapters."""
