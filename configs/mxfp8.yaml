# MXFP8: a power-of-two scale per 32 values. Native on Blackwell.
target: compressed-tensors
scheme: {dtype: e4m3, group: [1, 32], scale: e8m0}
activations: dynamic
