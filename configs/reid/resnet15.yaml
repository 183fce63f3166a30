# Distills the result of siglip2-base.yaml into a small embedder. It needs a GPU, and has never run on one.
out: runs/resnet15
backbone: resnet15
teacher: runs/siglip2-base/siglip2-base.safetensors
steps: 15000
batch: 1536
muon_rate: 0.005
adamw_rate: 0.002
strength: 0.8
checks: 8
int8: true
mirror: true
sets:
  - {layout: market1501, folder: datasets/market1501, odds: 2.4}
  - {layout: folders, folder: datasets/cuhk03, odds: 1.3}
  - {layout: cuhk01, folder: datasets/cuhk01, odds: 0.8}
  - {layout: folders, folder: datasets/cuhk03-large, odds: 0.3}
  - {layout: folders, folder: datasets/ward, odds: 0.2}
  - {layout: folders, folder: datasets/pku-reid, odds: 0.15}
  - {layout: folders, folder: datasets/3dpes, odds: 0.25}
  - {layout: unlabeled, folder: datasets/peta-cuhk-mit, odds: 1.3}
  - {layout: unlabeled, folder: datasets/pa100k, odds: 0.7}
  - {layout: unlabeled, folder: datasets/detection-crops, odds: 2.2}
thresholds_from: {layout: viper, folder: datasets/viper}
test:
  - {layout: market1501, folder: datasets/market1501}
  - {layout: viper, folder: datasets/viper}
