# NVFP4 for ComfyUI, with swizzled scales.
target: comfyui
scheme: {dtype: e2m1, group: [1, 16], scale: e4m3, search: true, scale_layout: 128x4}
activations: dynamic
