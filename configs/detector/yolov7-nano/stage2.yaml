# The second stage of the bundled detector, which adds people who fill the image.
out: runs/yolov7-nano-second
start_from: runs/yolov7-nano-first/yolov7-nano-first.safetensors
steps: 4000
seed: 1
muon_rate: 0.005
adamw_rate: 0.001
attention: true
crops:
  - {odds: 0.45, count: 24, side: 224, shortest: 36, tallest: 260}
  - {odds: 0.3, count: 10, side: 384, shortest: 110, tallest: 480}
  - {odds: 0.25, count: 5, side: 640, shortest: 380, tallest: 720}
sets:
  - {images: datasets/people/images/train/coco, odds: 1.5}
  - {images: datasets/people/images/train/crowdhuman, odds: 3, stretch: 1.4}
  - {images: datasets/people/images/train/inria, odds: 2.5}
  - {images: datasets/people/images/train/capston, odds: 0.5, stretch: 1.2}
  - {images: datasets/people/images/train/hazy, odds: 0.2}
  - {images: datasets/people/images/train/empty-scenes, odds: 1}
