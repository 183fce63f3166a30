# Table 5.
extends: market1501.yaml
out: runs/residual-attention/cuhk03-labelled
steps: 69000  # 600 epochs
sets: [{layout: cuhk03-labelled, folder: datasets/cuhk03-np}]
test: [{layout: cuhk03-labelled, folder: datasets/cuhk03-np}]
