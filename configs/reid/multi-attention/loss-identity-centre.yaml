# Table 5.
extends: market1501.yaml
out: runs/multi-attention/loss-identity-centre
losses: {soft_triple: 0}
