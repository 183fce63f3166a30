# Figure 6.
extends: market1501.yaml
out: runs/multi-attention/batch-32
batch: 32
steps: 40400  # 100 epochs
