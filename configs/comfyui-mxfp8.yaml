# MXFP8 for ComfyUI, with swizzled scales.
target: comfyui
scheme: {dtype: e4m3, group: [1, 32], scale: e8m0, scale_layout: 128x4}
activations: dynamic
