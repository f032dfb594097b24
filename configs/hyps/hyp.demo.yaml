# For the demonstration: tiny.yaml from scratch on shapes.yaml at 96 px, with AdamW. All else is as in the low file.

lr0: 0.004
lrf: 0.05
warmup_bias_lr: 0.01

# Training scales these two down for small images and few classes, too far for so short a run.
obj: 16.0
cls: 8.0
box: 0.1

scale: 0.2
mosaic: 0.5
