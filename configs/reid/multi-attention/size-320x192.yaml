# Table 9.
extends: market1501.yaml
out: runs/multi-attention/size-320x192
height: 320
width: 192
