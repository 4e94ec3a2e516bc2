# MXFP4 weights: 4.25 bits each. gpt-oss gets its own layout.
target: auto
scheme: {dtype: e2m1, group: [1, 32], scale: e8m0, scale_rounding: even}
activations: none
