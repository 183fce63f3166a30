# Table 7.
extends: market1501.yaml
out: runs/multi-attention/osnet_x0_5
backbone: osnet_x0_5
start_from: osnet_x0_5_imagenet
