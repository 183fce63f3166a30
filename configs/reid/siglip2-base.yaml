# Adapts all blocks of SigLIP 2, as the teacher for resnet15.yaml. It needs a GPU, and has never run on one.
out: runs/siglip2-base
backbone: siglip2-base
height: 256
width: 128
steps: 1500
batch: 384
optimiser: adam
rate: 0.0003
weight_decay: 0
strength: 0.9
checks: 3
sets:
  - {layout: market1501, folder: datasets/market1501, odds: 3}
  - {layout: folders, folder: datasets/cuhk03, odds: 3}
  - {layout: cuhk01, folder: datasets/cuhk01, odds: 1.8}
  - {layout: folders, folder: datasets/cuhk03-large, odds: 0.6}
  - {layout: folders, folder: datasets/ward, odds: 0.35}
  - {layout: folders, folder: datasets/pku-reid, odds: 0.3}
  - {layout: folders, folder: datasets/3dpes, odds: 0.6}
thresholds_from: {layout: viper, folder: datasets/viper}
test:
  - {layout: market1501, folder: datasets/market1501}
  - {layout: viper, folder: datasets/viper}
