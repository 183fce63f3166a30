# Table 8.
extends: market1501.yaml
out: runs/multi-attention/after-3
attention_after: [3]
