# Table 4.
extends: market1501.yaml
out: runs/multi-attention/cuhk03-detected
steps: 11500  # 100 epochs
sets: [{layout: cuhk03-detected, folder: datasets/cuhk03-np}]
test: [{layout: cuhk03-detected, folder: datasets/cuhk03-np}]
