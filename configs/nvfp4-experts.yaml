# NVFP4 for the routed experts alone, W4A4 with an input scale of 1.
target: modelopt
scheme: {dtype: e2m1, group: [1, 16], scale: e4m3, search: true}
activations: {static: 1}
rules:
  - {match: "**.experts.**"}
  - {match: "**", keep: true}
