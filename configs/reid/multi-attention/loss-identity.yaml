# Table 5.
extends: market1501.yaml
out: runs/multi-attention/loss-identity
losses: {soft_triple: 0, centre: 0}
