# YOLOv5x6: four outputs, for images of about 1280 pixels.
nc: 80
depth_multiple: 1.33
width_multiple: 1.25

# Width and height in pixels, a line per output.
anchors:
  - [19, 27, 44, 40, 38, 94]
  - [96, 68, 86, 152, 180, 137]
  - [140, 301, 303, 264, 238, 542]
  - [436, 615, 739, 380, 925, 792]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]                # 0: stride 2
  - [-1, 1, Conv, [128, 3, 2]]                  # 1: stride 4
  - [-1, 3, C3, [128]]                          # 2
  - [-1, 1, Conv, [256, 3, 2]]                  # 3: stride 8
  - [-1, 6, C3, [256]]                          # 4
  - [-1, 1, Conv, [512, 3, 2]]                  # 5: stride 16
  - [-1, 9, C3, [512]]                          # 6
  - [-1, 1, Conv, [768, 3, 2]]                  # 7: stride 32
  - [-1, 3, C3, [768]]                          # 8
  - [-1, 1, Conv, [1024, 3, 2]]                 # 9: stride 64
  - [-1, 3, C3, [1024]]                         # 10
  - [-1, 1, SPPF, [1024, 5]]                    # 11

head:
  - [-1, 1, Conv, [768, 1, 1]]                  # 12
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 13
  - [[-1, 8], 1, Concat, [1]]                   # 14
  - [-1, 3, C3, [768, False]]                   # 15
  - [-1, 1, Conv, [512, 1, 1]]                  # 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 17
  - [[-1, 6], 1, Concat, [1]]                   # 18
  - [-1, 3, C3, [512, False]]                   # 19
  - [-1, 1, Conv, [256, 1, 1]]                  # 20
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 21
  - [[-1, 4], 1, Concat, [1]]                   # 22
  - [-1, 3, C3, [256, False]]                   # 23: output at stride 8
  - [-1, 1, Conv, [256, 3, 2]]                  # 24
  - [[-1, 20], 1, Concat, [1]]                  # 25
  - [-1, 3, C3, [512, False]]                   # 26: output at stride 16
  - [-1, 1, Conv, [512, 3, 2]]                  # 27
  - [[-1, 16], 1, Concat, [1]]                  # 28
  - [-1, 3, C3, [768, False]]                   # 29: output at stride 32
  - [-1, 1, Conv, [768, 3, 2]]                  # 30
  - [[-1, 12], 1, Concat, [1]]                  # 31
  - [-1, 3, C3, [1024, False]]                  # 32: output at stride 64
  - [[23, 26, 29, 32], 1, Detect, [nc, anchors]] # 33
