"""The destination: what is there, the work folder, resuming and publishing."""
