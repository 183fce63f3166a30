# Table 9.
extends: market1501.yaml
out: runs/multi-attention/size-256x192
height: 256
width: 192
