# INT8 weights and activations, a scale per output channel.
target: compressed-tensors
scheme: {dtype: int8, group: row, scale: f32}
activations: dynamic
