# A short run from scratch with MAS on, to compare with mas-off.yaml.
extends: yolov7-nano/stage1.yaml
out: runs/mas-on
steps: 2500
attention: true
