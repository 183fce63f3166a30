# Table 9.
extends: market1501.yaml
out: runs/multi-attention/size-256x128
height: 256
width: 128
