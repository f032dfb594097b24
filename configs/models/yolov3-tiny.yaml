# YOLOv3-tiny: two outputs.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0

# Width and height in pixels, a line per output.
anchors:
  - [10, 14, 23, 27, 37, 58]
  - [81, 82, 135, 169, 344, 319]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [16, 3, 1]]                   # 0
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]            # 1
  - [-1, 1, Conv, [32, 3, 1]]                   # 2
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]            # 3
  - [-1, 1, Conv, [64, 3, 1]]                   # 4
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]            # 5
  - [-1, 1, Conv, [128, 3, 1]]                  # 6
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]            # 7
  - [-1, 1, Conv, [256, 3, 1]]                  # 8
  - [-1, 1, nn.MaxPool2d, [2, 2, 0]]            # 9
  - [-1, 1, Conv, [512, 3, 1]]                  # 10
  - [-1, 1, nn.ZeroPad2d, [[0, 1, 0, 1]]]       # 11
  - [-1, 1, nn.MaxPool2d, [2, 1, 0]]            # 12

head:
  - [-1, 1, Conv, [1024, 3, 1]]                 # 13
  - [-1, 1, Conv, [256, 1, 1]]                  # 14
  - [-1, 1, Conv, [512, 3, 1]]                  # 15
  - [-2, 1, Conv, [128, 1, 1]]                  # 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 17
  - [[-1, 8], 1, Concat, [1]]                   # 18
  - [-1, 1, Conv, [256, 3, 1]]                  # 19
  - [[19, 15], 1, Detect, [nc, anchors]]        # 20
