# The last stage of the bundled detector: a short run on the data of stage 4, with batch norm statistics frozen.
# To train the bundled weights further, set start_from to yolov7-nano and remove average_with.
extends: stage4.yaml
out: runs/yolov7-nano
start_from: runs/yolov7-nano-fifth/yolov7-nano-fifth.safetensors
steps: 2500
seed: 5
muon_rate: 0.0008
adamw_rate: 0.0002
fixed_norms: 0.99
checks: 1
int8: true
hide: 0.25
average_with: runs/yolov7-nano-fourth/yolov7-nano-fourth.safetensors
