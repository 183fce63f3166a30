# Table 6.
extends: market1501.yaml
out: runs/multi-attention/attention-none
attention: false
