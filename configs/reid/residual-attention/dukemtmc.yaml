# Table 4.
extends: market1501.yaml
out: runs/residual-attention/dukemtmc
steps: 154800  # 600 epochs
sets: [{layout: dukemtmc, folder: datasets/dukemtmc}]
test: [{layout: dukemtmc, folder: datasets/dukemtmc}]
