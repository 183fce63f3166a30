# Adds multiscale attention to the published YOLOv7, and tunes it on COCO's people. Meant for a GPU.
# First run: crosscam models pull yolov7
out: runs/yolov7-mas
size: yolov7
attention: true
start_from: yolov7
frozen: [stem]
steps: 30000
warmup_steps: 500
muon_rate: 0.0005
adamw_rate: 0.0003
hide: 0.25
crops:
  - {odds: 1, count: 16, side: 640, shortest: 24, tallest: 640}
sets:
  - {images: datasets/coco/train2017, labels: datasets/coco/annotations/instances_train2017.json}
validation:
  - {images: datasets/coco/val2017, labels: datasets/coco/annotations/instances_val2017.json}
