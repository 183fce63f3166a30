# The recipe shortened to minutes on a CPU: small images, and no ImageNet weights.
extends: market1501.yaml
out: runs/multi-attention/short
start_from:
height: 128
width: 64
steps: 210
warmup_steps: 30
drops: [0.85]
checks: 3
