# Figure 5.
extends: market1501.yaml
out: runs/multi-attention/stripes-0
stripes: 0
losses: {identity: 1}
