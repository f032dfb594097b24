# YOLO26. Its sizes are named yolo26n to yolo26x.
nc: 80
end2end: True  # It also trains a one-to-one head.
reg_max: 1     # A box's sides are predicted directly, not as bins.

# For each size: the depth, the width, and the most channels before scaling.
scales:
  n: [0.5, 0.25, 1024]
  s: [0.5, 0.5, 1024]
  m: [0.5, 1.0, 512]
  l: [1.0, 1.0, 512]
  x: [1.0, 1.5, 512]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [64, 3, 2]]                   # 0
  - [-1, 1, Conv, [128, 3, 2]]                  # 1
  - [-1, 2, C3k2, [256, False, 0.25]]           # 2
  - [-1, 1, Conv, [256, 3, 2]]                  # 3
  - [-1, 2, C3k2, [512, False, 0.25]]           # 4
  - [-1, 1, Conv, [512, 3, 2]]                  # 5
  - [-1, 2, C3k2, [512, True]]                  # 6
  - [-1, 1, Conv, [1024, 3, 2]]                 # 7
  - [-1, 2, C3k2, [1024, True]]                 # 8
  - [-1, 1, SPPF, [1024, 5, 3, True]]           # 9
  - [-1, 2, C2PSA, [1024]]                      # 10

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 11
  - [[-1, 6], 1, Concat, [1]]                   # 12
  - [-1, 2, C3k2, [512, True]]                  # 13
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 14
  - [[-1, 4], 1, Concat, [1]]                   # 15
  - [-1, 2, C3k2, [256, True]]                  # 16
  - [-1, 1, Conv, [256, 3, 2]]                  # 17
  - [[-1, 13], 1, Concat, [1]]                  # 18
  - [-1, 2, C3k2, [512, True]]                  # 19
  - [-1, 1, Conv, [512, 3, 2]]                  # 20
  - [[-1, 10], 1, Concat, [1]]                  # 21
  - [-1, 1, C3k2, [1024, True, 0.5, True]]      # 22
  - [[16, 19, 22], 1, Detect, [nc]]             # 23
