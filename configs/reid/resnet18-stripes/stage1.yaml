# The first stage of the bundled embedder, from ImageNet. stage2.yaml continues from it.
# docs/reference/models.md describes the data, and docs/reference/training-recipes.md the keys.
out: runs/resnet18-stripes-first
steps: 5500
muon_rate: 0.008
adamw_rate: 0.002
attention: true
sets:
  - {layout: market1501, folder: datasets/market1501}
  - {layout: cuhk01, folder: datasets/cuhk01}
