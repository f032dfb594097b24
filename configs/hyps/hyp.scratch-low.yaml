# Light augmentation. YOLOv5's default, and the usual choice for its n and s models.
# A file of your own, given with --hyp, needs only the values that differ from hyp.scratch-low.yaml.

lr0: 0.01             # learning rate after the warm-up
lrf: 0.01             # the last epoch's rate, as a share of lr0
momentum: 0.937       # SGD's momentum, or Adam's first beta
weight_decay: 0.0005  # on convolution weights, at the nominal batch of 64
warmup_epochs: 3.0    # never fewer than 100 batches
warmup_momentum: 0.8  # where momentum starts
warmup_bias_lr: 0.1   # where the biases' rate starts

box: 0.05             # weight of the box loss
cls: 0.5              # weight of the class loss, at 80 classes
cls_pw: 1.0           # extra weight on positives in the class loss
obj: 1.0              # weight of the objectness loss, at 640 px
obj_pw: 1.0           # extra weight on positives in the objectness loss
iou_t: 0.2            # accepted, but nothing reads it
anchor_t: 4.0         # a label matches anchors within this ratio of its sides
fl_gamma: 0.0         # focal loss exponent; 0 turns it off
# anchors: 3          # fit this many new anchors per level to the labels

hsv_h: 0.015          # largest change of hue, as a share
hsv_s: 0.7            # ... of saturation
hsv_v: 0.4            # ... of brightness
degrees: 0.0          # largest rotation
translate: 0.1        # largest shift, as a share of the side
scale: 0.5            # zoom between 1 - scale and 1 + scale
shear: 0.0            # largest shear, in degrees
perspective: 0.0      # useful up to about 0.001

flipud: 0.0           # chance of turning an image upside down
fliplr: 0.5           # chance of mirroring it
mosaic: 1.0           # chance of joining four images
mixup: 0.0            # chance of blending two mosaics
copy_paste: 0.0       # share of polygons pasted in again, mirrored
