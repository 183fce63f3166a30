# Trains the bundled detector further. It needs a GPU, and has never run on one.
# `python -m detector.training.coco_subset` writes the set coco-subset.
out: runs/yolov7-nano-gpu
start_from: yolov7-nano
steps: 100000
max_seconds: 720
workers: 10
seed: 6
muon_rate: 0.008
adamw_rate: 0.002
warmup_steps: 100
fixed_norms: 0.12
checks: 6
int8: true
hide: 0.15
rotate: 0.15
low_light: 0.3
crops:
  - {odds: 0.42, count: 160, side: 224, shortest: 22, tallest: 200}
  - {odds: 0.43, count: 80, side: 320, shortest: 50, tallest: 330}
  - {odds: 0.15, count: 32, side: 512, shortest: 170, tallest: 580}
sets:
  - {images: datasets/people/images/train/coco-subset}
  - {images: datasets/people/images/train/coco, odds: 2}
  - {images: datasets/people/images/train/crowdhuman, odds: 6}
  - {images: datasets/people/images/train/inria, odds: 3.5}
  - {images: datasets/people/images/train/empty-scenes, odds: 3}
validation:
  - {images: datasets/people/images/val/coco}
