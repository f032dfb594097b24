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
            with: adapter,vulkan,software_adapter
          - os: windows-latest
            with: none
          - os: macos-latest
            with: none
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
      - name: Install the software Vulkan driver
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends libvulkan1 mesa-vulkan-drivers
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: ${{ matrix.os }}-${{ env.RUSTUP_TOOLCHAIN }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      - run: cargo test --release --locked --no-fail-fast
