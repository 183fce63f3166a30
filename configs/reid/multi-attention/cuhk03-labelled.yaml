# Table 4.
extends: market1501.yaml
out: runs/multi-attention/cuhk03-labelled
steps: 11500  # 100 epochs
sets: [{layout: cuhk03-labelled, folder: datasets/cuhk03-np}]
test: [{layout: cuhk03-labelled, folder: datasets/cuhk03-np}]
