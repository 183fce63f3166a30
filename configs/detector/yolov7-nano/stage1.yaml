# The first stage of the bundled detector, from scratch. stage2.yaml continues from it.
# docs/reference/models.md describes the data, and docs/reference/training-recipes.md the keys.
out: runs/yolov7-nano-first
steps: 16000
muon_rate: 0.018
adamw_rate: 0.004
attention: true
crops:
  - {odds: 0.6, count: 24, side: 224, shortest: 36, tallest: 260}
  - {odds: 0.4, count: 10, side: 384, shortest: 110, tallest: 480}
sets:
  - {images: datasets/people/images/train/coco, odds: 1.5}
  - {images: datasets/people/images/train/crowdhuman, odds: 3, stretch: 1.4}
  - {images: datasets/people/images/train/inria, odds: 1.5}
  - {images: datasets/people/images/train/capston, odds: 0.5, stretch: 1.2}
  - {images: datasets/people/images/train/hazy, odds: 0.2}
  - {images: datasets/people/images/train/empty-scenes, odds: 1}
