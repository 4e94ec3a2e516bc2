"""Merges a PEFT LoRA into the weights of a source, without reading them."""
