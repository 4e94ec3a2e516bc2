"""What is stored for a quantized matrix, how it is chosen, and the reference for both."""
