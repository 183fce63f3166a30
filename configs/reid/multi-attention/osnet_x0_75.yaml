# Table 7.
extends: market1501.yaml
out: runs/multi-attention/osnet_x0_75
backbone: osnet_x0_75
start_from: osnet_x0_75_imagenet
