# YOLOv5s with ghost convolutions, which have about half the parameters.
nc: 80
depth_multiple: 0.33
width_multiple: 0.5

# Width and height in pixels, a line per output.
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]                # 0: stride 2
  - [-1, 1, GhostConv, [128, 3, 2]]             # 1: stride 4
  - [-1, 3, C3Ghost, [128]]                     # 2
  - [-1, 1, GhostConv, [256, 3, 2]]             # 3: stride 8
  - [-1, 6, C3Ghost, [256]]                     # 4
  - [-1, 1, GhostConv, [512, 3, 2]]             # 5: stride 16
  - [-1, 9, C3Ghost, [512]]                     # 6
  - [-1, 1, GhostConv, [1024, 3, 2]]            # 7: stride 32
  - [-1, 3, C3Ghost, [1024]]                    # 8
  - [-1, 1, SPPF, [1024, 5]]                    # 9

head:
  - [-1, 1, GhostConv, [512, 1, 1]]             # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 11
  - [[-1, 6], 1, Concat, [1]]                   # 12
  - [-1, 3, C3Ghost, [512, False]]              # 13
  - [-1, 1, GhostConv, [256, 1, 1]]             # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 15
  - [[-1, 4], 1, Concat, [1]]                   # 16
  - [-1, 3, C3Ghost, [256, False]]              # 17: output at stride 8
  - [-1, 1, GhostConv, [256, 3, 2]]             # 18
  - [[-1, 14], 1, Concat, [1]]                  # 19
  - [-1, 3, C3Ghost, [512, False]]              # 20: output at stride 16
  - [-1, 1, GhostConv, [512, 3, 2]]             # 21
  - [[-1, 10], 1, Concat, [1]]                  # 22
  - [-1, 3, C3Ghost, [1024, False]]             # 23: output at stride 32
  - [[17, 20, 23], 1, Detect, [nc, anchors]]    # 24
