# A tag such as v0.1.0 builds the binaries and drafts a release with them. Started by hand, it only builds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # The older the Ubuntu, the more systems have a glibc that is new enough for the binary.
        os: [ubuntu-22.04, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      RUSTUP_TOOLCHAIN: "1.95.0"
      YOLOTRAIN_OFFLINE: "1"
      PROGRAM: target/release/yolotrain${{ matrix.os == 'windows-latest' && '.exe' || '' }}
      # A fresh Windows has no Visual C++ runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - run: cargo build --release --locked
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test "$("$PROGRAM" --version)" = "yolotrain ${GITHUB_REF_NAME#v}"
      - name: Train on the CPU
        run: |
          "$PROGRAM" --data shapes.yaml --weights '' --cfg tiny.yaml --imgsz 96 --epochs 2 --device cpu
      - run: scripts/package_release.sh "$PROGRAM" dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum yolotrain-* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes yolotrain-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
