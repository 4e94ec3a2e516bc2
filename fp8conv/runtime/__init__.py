"""Carries out plans: stripes stream from a source, through the kernels, to the output."""
