# YOLOv5's layers under YOLOv8's head. Its sizes are named yolov5nu to yolov5xu.
nc: 80

# For each size: the depth, the width, and the most channels before scaling.
scales:
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 1024]
  l: [1.0, 1.0, 1024]
  x: [1.33, 1.25, 1024]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]                # 0: stride 2
  - [-1, 1, Conv, [128, 3, 2]]                  # 1: stride 4
  - [-1, 3, C3, [128]]                          # 2
  - [-1, 1, Conv, [256, 3, 2]]                  # 3: stride 8
  - [-1, 6, C3, [256]]                          # 4
  - [-1, 1, Conv, [512, 3, 2]]                  # 5: stride 16
  - [-1, 9, C3, [512]]                          # 6
  - [-1, 1, Conv, [1024, 3, 2]]                 # 7: stride 32
  - [-1, 3, C3, [1024]]                         # 8
  - [-1, 1, SPPF, [1024, 5]]                    # 9

head:
  - [-1, 1, Conv, [512, 1, 1]]                  # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 11
  - [[-1, 6], 1, Concat, [1]]                   # 12
  - [-1, 3, C3, [512, False]]                   # 13
  - [-1, 1, Conv, [256, 1, 1]]                  # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 15
  - [[-1, 4], 1, Concat, [1]]                   # 16
  - [-1, 3, C3, [256, False]]                   # 17: output at stride 8
  - [-1, 1, Conv, [256, 3, 2]]                  # 18
  - [[-1, 14], 1, Concat, [1]]                  # 19
  - [-1, 3, C3, [512, False]]                   # 20: output at stride 16
  - [-1, 1, Conv, [512, 3, 2]]                  # 21
  - [[-1, 10], 1, Concat, [1]]                  # 22
  - [-1, 3, C3, [1024, False]]                  # 23: output at stride 32
  - [[17, 20, 23], 1, Detect, [nc]]             # 24
