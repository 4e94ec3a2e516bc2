# FP8 for ComfyUI, one scale per weight.
target: comfyui
scheme: {dtype: e4m3, group: tensor, scale: f32}
activations: dynamic
