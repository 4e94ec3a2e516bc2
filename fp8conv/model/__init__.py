"""The two features that run a model, through transformers: calibration and logit checks."""
