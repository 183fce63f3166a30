# Table 7.
extends: market1501.yaml
out: runs/multi-attention/osnet_ibn_x1_0
backbone: osnet_ibn_x1_0
start_from: osnet_ibn_x1_0_imagenet
