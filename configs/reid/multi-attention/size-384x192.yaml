# Table 9.
extends: market1501.yaml
out: runs/multi-attention/size-384x192
height: 384
width: 192
