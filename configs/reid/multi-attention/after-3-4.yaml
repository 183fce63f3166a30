# Table 8.
extends: market1501.yaml
out: runs/multi-attention/after-3-4
attention_after: [3, 4]
