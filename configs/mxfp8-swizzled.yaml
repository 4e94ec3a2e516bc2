# MXFP8 with scales in 128x4 tiles, for your own Blackwell kernels.
target: raw
scheme: {dtype: e4m3, group: [1, 32], scale: e8m0, scale_layout: 128x4}
activations: dynamic
