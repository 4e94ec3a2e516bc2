# FP8 for ComfyUI, one scale per weight.
target: comfyui
scheme: {dtype: e4m3, group: tensor, scale: f32}
activations: none  # ComfyUI would cast them with a scale of 1, and clip.
