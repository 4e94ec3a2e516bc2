"""Chooses codes and scales that keep a model's outputs, a transformer block at a time."""
