# FP8, one scale per weight, shared by the layers that engines fuse.
target: compressed-tensors
scheme: {dtype: e4m3, group: tensor, scale: f32}
activations: dynamic
