# NVFP4 weights: 4.5 bits each. For W4A4 on Blackwell, set activations: static.
target: auto
scheme: {dtype: e2m1, group: [1, 16], scale: e4m3, search: true}
activations: none
