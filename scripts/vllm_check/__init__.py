"""Loads a checkpoint with vLLM's own code, on a CPU. Start it with `run`."""
