# Table 5.
extends: market1501.yaml
out: runs/multi-attention/loss-identity-triple
losses: {centre: 0}
