"""Runs a model in torch, a block at a time: for statistics, and for comparing its outputs."""

from functools import partial

from fp8conv.errors import importing_extra

# Put this around an import of any module here but `results` and `text`.
importing_torch = partial(importing_extra, "running a model", "transformers")
