"""The commands as Python functions, and the destination that they write safely."""
