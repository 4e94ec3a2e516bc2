"""What is in a checkpoint: its files, its tensors and its weights."""
