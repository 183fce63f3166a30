# The second stage of the bundled embedder, which adds the fine stripes and more people.
# To train the bundled weights further, set start_from to resnet18-stripes.
# The bundled run took its first 1,500 steps at a strength of 0.6 and with a sampling weight (odds) of 1.6 for Market-1501.
out: runs/resnet18-stripes
start_from: runs/resnet18-stripes-first/resnet18-stripes-first.safetensors
steps: 13000
seed: 1
muon_rate: 0.0055
adamw_rate: 0.002
fine_stripes: true
frozen: [trunk.0, trunk.1, trunk.4, trunk.5]  # the first stage, which takes the most time
strength: 0.45
checks: 6
int8: true
mirror: true
sets:
  - {layout: market1501, folder: datasets/market1501, odds: 2.1}
  - {layout: cuhk01, folder: datasets/cuhk01, odds: 0.8}
  - {layout: folders, folder: datasets/cuhk03, odds: 0.6}
  - {layout: folders, folder: datasets/ward, odds: 0.5}
  - {layout: folders, folder: datasets/pku-reid, odds: 1.3}
thresholds_from: {layout: viper, folder: datasets/viper}
test:
  - {layout: market1501, folder: datasets/market1501}
  - {layout: viper, folder: datasets/viper}
