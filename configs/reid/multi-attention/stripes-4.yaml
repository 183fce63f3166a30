# Figure 5.
extends: market1501.yaml
out: runs/multi-attention/stripes-4
stripes: 4
losses: {identity: 5}
