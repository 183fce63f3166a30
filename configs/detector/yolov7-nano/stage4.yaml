# The fourth stage of the bundled detector, with more of the best-labeled sets.
extends: stage3.yaml
out: runs/yolov7-nano-fourth
start_from: runs/yolov7-nano-third/yolov7-nano-third.safetensors
steps: 8000
seed: 3
muon_rate: 0.0035
adamw_rate: 0.0008
warmup_steps: 30
fixed_norms: 0.25
checks: 2
hide: 0.15
crops:
  - {odds: 0.12, count: 40, side: 160, shortest: 18, tallest: 100}
  - {odds: 0.38, count: 24, side: 224, shortest: 36, tallest: 240}
  - {odds: 0.3, count: 9, side: 384, shortest: 80, tallest: 440}
  - {odds: 0.2, count: 4, side: 576, shortest: 260, tallest: 640}
sets:
  - {images: datasets/people/images/train/coco, odds: 2.5}
  - {images: datasets/people/images/train/coco-train, odds: 2.5}
  - {images: datasets/people/images/train/coco-256, odds: 0.35, stretch: 1.25}
  - {images: datasets/people/images/train/voc2012, odds: 2}
  - {images: datasets/people/images/train/crowdhuman, odds: 2.6, stretch: 1.4}
  - {images: datasets/people/images/train/inria, odds: 4.5}
  - {images: datasets/people/images/train/capston, odds: 0.2, stretch: 1.2}
  - {images: datasets/people/images/train/hazy, odds: 0.1}
  - {images: datasets/people/images/train/empty-scenes, odds: 1}
  - {images: datasets/people/images/train/coco-train-empty, odds: 0.8}
  - {images: datasets/people/images/train/voc2012-empty, odds: 0.7}
