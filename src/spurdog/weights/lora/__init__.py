"""Reads LoRA adapters, and packs them as `core.lora` describes."""
