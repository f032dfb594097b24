# The tests of a fresh clone, on each system. See docs/testing.md.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # `with` is what the runner offers. Tests that need more are ignored, and fail if something listed is missing.
        include:
          - os: ubuntu-24.04
            with: adapter,vulkan,software_adapter,ffmpeg,no_proxy
          - os: windows-latest
            with: no_proxy
          - os: macos-latest
            with: no_proxy
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 150
    env:
      RUSTUP_TOOLCHAIN: "1.95.0"
      YOLOTRAIN_TEST_WITH: ${{ matrix.with }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - name: Install the software Vulkan driver and ffmpeg
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends libvulkan1 mesa-vulkan-drivers ffmpeg
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: ${{ matrix.os }}-${{ env.RUSTUP_TOOLCHAIN }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      - run: cargo test --release --locked --no-fail-fast
      - name: Check DX12 and train on its software adapter, with Windows' shader compiler and then with DXC
        if: runner.os == 'Windows' && !cancelled()
        env:
          YOLOTRAIN_OFFLINE: "1"
        run: |
          mkdir fxc dxc
          scripts/fetch_dxc.sh dxc
          for compiler in fxc dxc; do
            cp target/release/yolotrain.exe "$compiler"
            export WGPU_DX12_COMPILER="$compiler"
            on_dx12=(--cfg tiny --api dx12 --device 0)
            "$compiler/yolotrain.exe" doctor "${on_dx12[@]}"
            "$compiler/yolotrain.exe" --data shapes.yaml --weights '' --imgsz 64 --epochs 2 "${on_dx12[@]}"
          done
