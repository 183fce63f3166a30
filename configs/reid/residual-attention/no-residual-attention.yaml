# The ablation without residual attention.
extends: market1501.yaml
out: runs/residual-attention/no-residual-attention
residual_attention: false
