# Table 8.
extends: market1501.yaml
out: runs/multi-attention/after-2
attention_after: [2]
