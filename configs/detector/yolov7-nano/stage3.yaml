# The third stage of the bundled detector, which adds distant and partly occluded people and more kinds of image.
# The bundled run was stopped at 75% of these steps, since the last stage lowers the learning rates itself.
out: runs/yolov7-nano-third
start_from: runs/yolov7-nano-second/yolov7-nano-second.safetensors
steps: 20000
seed: 2
muon_rate: 0.011
adamw_rate: 0.0025
checks: 8
frozen: [stem]  # saves 30% of a step
hide: 0.25
crops:
  - {odds: 0.2, count: 44, side: 160, shortest: 16, tallest: 100}
  - {odds: 0.35, count: 24, side: 224, shortest: 40, tallest: 240}
  - {odds: 0.28, count: 10, side: 384, shortest: 110, tallest: 460}
  - {odds: 0.17, count: 5, side: 576, shortest: 320, tallest: 680}
sets:
  - {images: datasets/people/images/train/coco, odds: 1.5}
  - {images: datasets/people/images/train/coco-train, odds: 1.5}
  - {images: datasets/people/images/train/coco-256, odds: 0.6, stretch: 1.25}
  - {images: datasets/people/images/train/voc2012, odds: 1.5}
  - {images: datasets/people/images/train/crowdhuman, odds: 3, stretch: 1.4}
  - {images: datasets/people/images/train/inria, odds: 2.5}
  - {images: datasets/people/images/train/capston, odds: 0.4, stretch: 1.2}
  - {images: datasets/people/images/train/hazy, odds: 0.2}
  - {images: datasets/people/images/train/empty-scenes, odds: 1}
  - {images: datasets/people/images/train/coco-train-empty, odds: 0.5}
  - {images: datasets/people/images/train/coco-256-empty, odds: 0.1, stretch: 1.25}
  - {images: datasets/people/images/train/voc2012-empty, odds: 0.5}
validation:
  - {images: datasets/people/images/val/coco}
