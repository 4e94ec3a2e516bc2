# MXFP8 for a denoiser with diffusers' names, with swizzled scales.
target: diffusers
scheme: {dtype: e4m3, group: [1, 32], scale: e8m0, scale_layout: 128x4}
activations: dynamic
