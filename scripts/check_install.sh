#!/usr/bin/env bash
# Installs the program from `cargo package` and with `cargo install --git`, and runs its main job outside the checkout.
# Usage: check_install.sh [package] [git]   (default: both). The git install takes the last commit.
# Both builds share CARGO_TARGET_DIR and the lock file, so after a release build only this crate is compiled.
set -euo pipefail
cd "$(dirname "$0")/.."

checkout="$PWD"
mkdir -p "${CARGO_TARGET_DIR:=target}"
CARGO_TARGET_DIR="$(cd "$CARGO_TARGET_DIR" && pwd)"
export CARGO_TARGET_DIR
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

fail() {
    echo "FAIL: $*" >&2
    exit 1
}

# cargo_install WAY ARGUMENT...
cargo_install() {
    local log="$scratch/$1.log" root="$scratch/$1"
    shift
    cargo install --locked --color never --root "$root" "$@" 2>&1 | tee "$log"
    echo "Crates compiled: $(grep -c '^ *Compiling ' "$log" || true)"
}

from_package() {
    local version sources
    version="$(cargo pkgid --locked | sed 's/.*[#@]//')"
    sources="$scratch/yolotrain-$version"
    # The install below is the verification. Cargo's own would build every dependency again, in another profile.
    cargo package --locked --no-verify --allow-dirty
    # With the archive's old dates, Cargo would take the checkout's build for this one and compile nothing.
    tar -xmzf "$CARGO_TARGET_DIR/package/yolotrain-$version.crate" -C "$scratch"
    for file in Cargo.lock README.md LICENSE-MIT LICENSE-APACHE; do
        [ -s "$sources/$file" ] || fail "the package lacks $file"
    done
    if find "$sources" -type f \( -name '*.pt' -o -name '*.onnx' -o -size +1024k \) | grep .; then
        fail "the package has weights or large files"
    fi
    cargo_install package --path "$sources"
    grep -q '^ *Compiling yolotrain ' "$scratch/package.log" || fail "the package's sources were not compiled"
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
