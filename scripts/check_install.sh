#!/usr/bin/env bash
# Installs the program from `cargo package` and with `cargo install --git`, and runs its main job outside the checkout.
# Usage: check_install.sh [package] [git]   (default: both). The git install takes the last commit.
# Both builds share CARGO_TARGET_DIR and the lock file, so after a release build only this crate is compiled.
# Its build there is removed afterwards; those of the dependencies stay.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout="$PWD"
mkdir -p "${CARGO_TARGET_DIR:=target}"
CARGO_TARGET_DIR="$(cd "$CARGO_TARGET_DIR" && pwd)"
export CARGO_TARGET_DIR
scratch="$(mktemp -d)"

# Cargo files this crate's builds under one name wherever the sources are, and tells them apart by date alone. Neither
# must an install reuse the checkout's build, nor the checkout an install's.
forget_build() { cargo clean --quiet --locked --release --package yolotrain; }
trap 'rm -rf "$scratch"; forget_build' EXIT

fail() {
    echo "FAIL: $*" >&2
    exit 1
}

# cargo_install WAY ARGUMENT...
cargo_install() {
    local log="$scratch/$1.log" root="$scratch/$1"
    shift
    forget_build
    cargo install --locked --color never --root "$root" "$@" 2>&1 | tee "$log"
    grep -q '^ *Compiling yolotrain ' "$log" || fail "the installed sources were not compiled"
    echo "Crates compiled: $(grep -c '^ *Compiling ' "$log")"
}

from_package() {
    local version sources
    version="$(cargo pkgid --locked | sed 's/.*[#@]//')"
    sources="$scratch/yolotrain-$version"
    # The install below is the verification. Cargo's own would build every dependency again, in another profile.
    cargo package --locked --no-verify --allow-dirty
    tar -xzf "$CARGO_TARGET_DIR/package/yolotrain-$version.crate" -C "$scratch"
    for file in Cargo.lock README.md LICENSE-MIT LICENSE-APACHE; do
        [ -s "$sources/$file" ] || fail "the package lacks $file"
    done
    if find "$sources" -type f \( -name '*.pt' -o -name '*.onnx' -o -size +1024k \) | grep .; then
        fail "the package has weights or large files"
    fi
    cargo_install package --path "$sources"
    rm -rf "$sources"
}

from_git() {
    cargo_install git --git "file://$checkout" --rev "$(git rev-parse HEAD)" yolotrain
}

main_job() (
    local program="$scratch/$1/bin/yolotrain" run=runs/train/exp
    mkdir "$scratch/$1/work"
    cd "$scratch/$1/work"
    export YOLOTRAIN_OFFLINE=1 YOLOTRAIN_CACHE_DIR="$PWD/cache" YOLOTRAIN_CONFIG_DIR="$PWD/config"
    unset YOLOTRAIN_DATASETS_DIR
    "$program" --data shapes.yaml --weights '' --cfg tiny.yaml --hyp hyp.scratch-low.yaml --imgsz 96 --epochs 2 --device cpu
    for file in weights/best.mpk results.png metrics.json report.html; do
        [ -s "$run/$file" ] || fail "the run wrote no $file"
    done
    [ "$(wc -l <"$run/results.csv")" -eq 3 ] || fail "results.csv does not have two epochs"
    "$program" detect --weights "$run/weights/best.mpk" --source "$run/train_batch0.jpg" --imgsz 96 --device cpu
    [ -s runs/detect/exp/train_batch0.jpg ] || fail "detect drew no picture"
    "$program" completions bash | bash -n
)

[ $# -gt 0 ] || set -- package git
for way in "$@"; do
    case "$way" in
    package) from_package ;;
    git) from_git ;;
    *) fail "usage: $0 [package] [git]" ;;
    esac
    main_job "$way"
    echo "PASS: installed from $way, it trains and detects outside the checkout"
done
