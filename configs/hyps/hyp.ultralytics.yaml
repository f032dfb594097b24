# The defaults of YOLOv5u, YOLOv8, YOLO11 and YOLO26.
# A file of your own, given with --hyp, needs only the values that differ from these.

lr0: 0.01             # learning rate after the warm-up; --optimizer auto chooses its own
lrf: 0.01             # the rate after the last epoch, as a share of lr0
momentum: 0.937       # SGD's and MuSGD's momentum, or Adam's first beta
weight_decay: 0.0005  # on convolution weights, at the nominal batch
warmup_epochs: 3.0    # always over before the last epoch
warmup_momentum: 0.8  # where momentum starts
warmup_bias_lr: 0.1   # where the biases' rate starts; 0 under --optimizer auto
nbs: 64               # the nominal batch: gradients are summed over about this many images

box: 7.5              # weight of the box loss
cls: 0.5              # weight of the class loss
cls_pw: 0.0           # weighs each class by its label count to the power of minus this
dfl: 1.5              # weight of the distribution focal loss, or of YOLO26's L1 loss

hsv_h: 0.015          # largest shift of hue, as a share of the circle
hsv_s: 0.7            # largest change of saturation, as a share
hsv_v: 0.4            # ... of brightness
degrees: 0.0          # largest rotation
translate: 0.1        # largest shift, as a share of the side
scale: 0.5            # zoom between 1 - scale and 1 + scale
shear: 0.0            # largest shear, in degrees
perspective: 0.0      # useful up to about 0.001

flipud: 0.0           # chance of turning an image upside down
fliplr: 0.5           # chance of mirroring it
bgr: 0.0              # chance of swapping red and blue
mosaic: 1.0           # chance of joining four images
mixup: 0.0            # chance of blending two samples
cutmix: 0.0           # chance of copying a rectangle from another sample
copy_paste: 0.0       # share of polygons pasted in again, mirrored
