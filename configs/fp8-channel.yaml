# FP8, a scale per output channel. Loads everywhere, at any shape.
target: compressed-tensors
scheme: {dtype: e4m3, group: row, scale: f32}
activations: dynamic
