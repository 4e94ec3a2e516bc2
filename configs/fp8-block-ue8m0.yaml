# fp8-block with power-of-two scales, which DeepGEMM loads without requantizing.
target: deepseek
scheme: {dtype: e4m3, group: [128, 128], scale: pow2}
activations: dynamic
