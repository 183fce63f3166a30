# A short run from scratch with MAS off, to compare with mas-on.yaml.
extends: yolov7-nano/stage1.yaml
out: runs/mas-off
steps: 2500
attention: false
