# "A practical object detection-based multiscale attention strategy for person reidentification", table 3.
# docs/reference/papers.md lists the values that the paper leaves open.
out: runs/residual-attention/market1501
backbone: resnet50
attention: false
residual_attention: true
mas: true
height: 256
width: 128
augmentation: plain
optimiser: adam
rate: 0.0008
weight_decay: 0.0005
batch: 64
steps: 121200  # 600 epochs
warmup_steps: 2000
drops: [0.35, 0.7]
checks: 20
sets: [{layout: market1501, folder: datasets/market1501}]
test: [{layout: market1501, folder: datasets/market1501}]
