# The ablation without MAS.
extends: market1501.yaml
out: runs/residual-attention/no-mas
mas: false
