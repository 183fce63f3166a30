# The recipe shortened to minutes on a CPU, with small images.
extends: market1501.yaml
out: runs/residual-attention/short
height: 128
width: 64
steps: 90
warmup_steps: 15
drops: [0.85]
checks: 3
