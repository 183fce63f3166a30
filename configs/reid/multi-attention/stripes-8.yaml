# Figure 5.
extends: market1501.yaml
out: runs/multi-attention/stripes-8
stripes: 8
losses: {identity: 9}
