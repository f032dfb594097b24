# The default of YOLOv7-tiny.
# hyp.scratch-low.yaml explains the values that YOLOv5 has too.

lr0: 0.01
lrf: 0.01
momentum: 0.937
weight_decay: 0.0005
warmup_epochs: 3.0
warmup_momentum: 0.8
warmup_bias_lr: 0.1

box: 0.05
cls: 0.5
cls_pw: 1.0
obj: 1.0
obj_pw: 1.0
iou_t: 0.2
anchor_t: 4.0
fl_gamma: 0.0
loss_ota: 1  # 1 assigns labels by SimOTA, 0 as YOLOv5 does

hsv_h: 0.015
hsv_s: 0.7
hsv_v: 0.4
degrees: 0.0
translate: 0.1
scale: 0.5  # zoom between 1 - scale and 1.1 + scale
shear: 0.0
perspective: 0.0

flipud: 0.0
fliplr: 0.5
mosaic: 1.0  # one mosaic in five joins nine images
mixup: 0.05
copy_paste: 0.0
paste_in: 0.05  # chance of pasting in objects from other images; needs polygon labels
