"""Runs plans: stripes stream from a source, through the kernels, to a sink."""
