"""Runs a model in torch, a block at a time: for statistics, and for comparing its outputs."""
