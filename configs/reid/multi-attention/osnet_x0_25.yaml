# Table 7.
extends: market1501.yaml
out: runs/multi-attention/osnet_x0_25
backbone: osnet_x0_25
start_from: osnet_x0_25_imagenet
