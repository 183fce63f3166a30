# "A Multi-Attention Approach for Person Re-Identification Using Deep Learning", table 3.
# First run: crosscam models pull osnet_x1_0_imagenet. docs/reference/papers.md lists the values that the paper leaves open.
out: runs/multi-attention/market1501
backbone: osnet_x1_0
start_from: osnet_x1_0_imagenet
attention: true
stripes: 6
height: 384
width: 128
augmentation: plain
losses: {identity: 7, soft_triple: 1, centre: 0.0005, centres: 10, margin: 0.01, scale: 20}
optimiser: sgd
rate: 0.04
batch: 64
steps: 20200  # 100 epochs
warmup_steps: 1000
drops: [0.35, 0.7]
checks: 20
rerank: true
sets: [{layout: market1501, folder: datasets/market1501}]
test: [{layout: market1501, folder: datasets/market1501}]
