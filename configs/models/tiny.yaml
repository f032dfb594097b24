# A small network with every kind of operation, for the demo and for tests. It suits images of 64 to 256 pixels.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0

# Width and height in pixels, a line per output.
anchors:
  - [8, 8, 12, 18, 18, 12]
  - [22, 22, 26, 38, 38, 26]
  - [48, 48, 64, 96, 96, 64]

# Each layer is [inputs, repeats, module, arguments].
backbone:
  - [-1, 1, Conv, [16, 6, 2, 2]]                # 0: stride 2
  - [-1, 1, Conv, [32, 3, 2]]                   # 1: stride 4
  - [-1, 1, Conv, [32, 3, 2]]                   # 2: stride 8
  - [-1, 1, C3, [32]]                           # 3
  - [-1, 1, Conv, [64, 3, 2]]                   # 4: stride 16
  - [-1, 1, Bottleneck, [64]]                   # 5
  - [-1, 1, Conv, [64, 3, 2]]                   # 6: stride 32
  - [-1, 1, SPPF, [64, 3]]                      # 7: output at stride 32

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 8
  - [[-1, 5], 1, Concat, [1]]                   # 9
  - [-1, 1, Bottleneck, [64, False]]            # 10: output at stride 16
  - [-1, 1, nn.Upsample, [None, 2, nearest]]    # 11
  - [[-1, 3], 1, Concat, [1]]                   # 12
  - [-1, 1, Bottleneck, [32, False]]            # 13: output at stride 8
  - [[13, 10, 7], 1, Detect, [nc, anchors]]     # 14
