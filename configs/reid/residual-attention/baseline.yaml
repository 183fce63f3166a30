# Table 2: ResNet-50 alone.
extends: market1501.yaml
out: runs/residual-attention/baseline
mas: false
residual_attention: false
