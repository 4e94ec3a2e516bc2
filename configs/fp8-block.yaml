# FP8 in 128x128 blocks, as DeepSeek and Qwen release their models.
target: deepseek
scheme: {dtype: e4m3, group: [128, 128], scale: f32}
activations: dynamic
