# The fifth stage of the bundled detector, in which no layer is frozen.
extends: stage4.yaml
out: runs/yolov7-nano-fifth
start_from: runs/yolov7-nano-fourth/yolov7-nano-fourth.safetensors
steps: 14000
seed: 4
muon_rate: 0.003
adamw_rate: 0.0007
frozen: []
fixed_norms: 0
checks: 1
hide: 0.25
crops:
  - {odds: 0.12, count: 40, side: 160, shortest: 18, tallest: 100}
  - {odds: 0.42, count: 26, side: 224, shortest: 36, tallest: 240}
  - {odds: 0.3, count: 10, side: 384, shortest: 70, tallest: 440}
  - {odds: 0.16, count: 5, side: 544, shortest: 220, tallest: 620}
sets:
  - {images: datasets/people/images/train/coco, odds: 2.3}
  - {images: datasets/people/images/train/coco-train, odds: 2.5}
  - {images: datasets/people/images/train/coco-256, odds: 0.35, stretch: 1.25}
  - {images: datasets/people/images/train/voc2012, odds: 1.7}
  - {images: datasets/people/images/train/crowdhuman, odds: 3.4, stretch: 1.4}
  - {images: datasets/people/images/train/inria, odds: 4}
  - {images: datasets/people/images/train/capston, odds: 0.2, stretch: 1.2}
  - {images: datasets/people/images/train/hazy, odds: 0.1}
  - {images: datasets/people/images/train/empty-scenes, odds: 1}
  - {images: datasets/people/images/train/coco-train-empty, odds: 0.8}
  - {images: datasets/people/images/train/voc2012-empty, odds: 0.7}
