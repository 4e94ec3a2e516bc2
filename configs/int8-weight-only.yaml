# INT8 weights, packed four to an int32; activations stay as they are.
target: compressed-tensors
scheme: {dtype: int8, group: row, scale: bf16}  # Engines hold these scales in the model's dtype.
activations: none
