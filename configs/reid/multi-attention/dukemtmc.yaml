# Table 3.
extends: market1501.yaml
out: runs/multi-attention/dukemtmc
steps: 25800  # 100 epochs
sets: [{layout: dukemtmc, folder: datasets/dukemtmc}]
test: [{layout: dukemtmc, folder: datasets/dukemtmc}]
