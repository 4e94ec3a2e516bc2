# FP8 for a denoiser with diffusers' names, one scale per weight.
target: diffusers
scheme: {dtype: e4m3, group: tensor, scale: f32}
activations: dynamic
