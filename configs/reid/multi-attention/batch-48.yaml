# Figure 6.
extends: market1501.yaml
out: runs/multi-attention/batch-48
batch: 48
steps: 27000  # 100 epochs
