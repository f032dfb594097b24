#!/usr/bin/env bash
# Trains on software drivers that are old, crash or round badly, and runs `doctor` under the validation layer.
# Usage: check_drivers.sh PROGRAM [CHECK...]. The check `rounding` needs the tools in ../shared/gpus.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 PROGRAM [CHECK...]" >&2 && exit 2; }
program="$(realpath "$1")" checks=("${@:2}")
cd "$(dirname "$0")/.."
source scripts/tools.sh
if [ ${#checks[@]} -eq 0 ]; then
    checks=(validation system_driver wide_vectors swiftshader)
    [ ! -d ../shared/gpus ] || checks+=(rounding)
fi

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
vulkan_tools
export VK_DRIVER_FILES="$lavapipe" VK_LAYER_PATH="$work" XDG_RUNTIME_DIR="$work"
export YOLOTRAIN_CACHE_DIR="$work/cache" YOLOTRAIN_CONFIG_DIR="$work/config" YOLOTRAIN_OFFLINE=1

fail() {
    cat "$work/log"
    echo "FAIL $check: $1"
    exit 1
}

said() { grep -qE "$1" "$work/log" || fail "it did not say '$1'"; }

# Four updates, as on a device's first use.
train() {
    rm -rf "$work/cache/verdicts"
    train_again "$@"
}

train_again() {
    rm -rf "$work/exp"
    "$program" --data shapes.yaml --weights '' --cfg tiny --imgsz 64 --batch-size 64 --epochs 1 --noplots --device 0 \
        --project "$work" "$@" >"$work/log" 2>&1 || fail "it did not train"
}

trains_at_the_first_try() {
    train
    said '^Device: .*SPIR-V'
    ! grep -q 'warning: not using' "$work/log" || fail "some kernels failed"
}

validation() {
    validation_layer "$work"
    local wgsl module
    mkdir "$work/shaders"
    for wgsl in 0 1; do
        VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true VK_LOADER_DEBUG=layer \
            YOLOTRAIN_WGSL=$wgsl YOLOTRAIN_DUMP_SHADERS="$work/shaders" \
            "$program" doctor --cfg tiny --device 0 >"$work/log" 2>&1 || fail "doctor failed"
        ! complaints "$work/log" | grep . || fail "the validation layer objects"
    done
    for module in "$work"/shaders/*.spv; do
        "$checkers/bin/spirv-val" --target-env vulkan1.3 "$module" || fail "${module##*/} is invalid"
    done
}

system_driver() { VK_DRIVER_FILES="$system_lavapipe" trains_at_the_first_try; }

# At this width, Mesa 26's lavapipe crashes on cooperative matrices.
wide_vectors() { LP_NATIVE_VECTOR_WIDTH=512 train; }

unpack_swiftshader() {
    mkdir -p "$tools/swiftshader"
    as_root apt-get update -qq
    (cd "$work" && apt-get download -qq chromium-common && dpkg-deb -x chromium-common*.deb "$tools/swiftshader")
}

swiftshader() {
    once swiftshader unpack_swiftshader
    VK_DRIVER_FILES="$tools/swiftshader/usr/lib/chromium/vk_swiftshader_icd.json" trains_at_the_first_try
}

# Where f32 rounds toward zero, an overflow of f16 gives 65504 and not infinity.
rounding() {
    stand_ins "$work"
    python_tools
    echo "obj: 1000000.0" >"$work/overflow.yaml"
    local -x VK_INSTANCE_LAYERS=VK_LAYER_TEST_pretend HW_RTZ=1 HW_DUMP="$work"
    train --no-matrix
    # A software driver may be fastest in f32. Among equal timings, mixed precision wins.
    sed -i 's/^{"Speed":.*/{"Speed":1e9}/' "$work"/cache/verdicts/*/*/*.json
    train_again --no-matrix --hyp "$work/overflow.yaml"
    said '^Device: .*SPIR-V.*mixed precision'
    "$python" - "$work/exp/weights/last.mpk" <<'END' || fail "not all four updates were skipped"
import pathlib, sys, msgpack
state = msgpack.unpackb(pathlib.Path(sys.argv[1]).read_bytes())["training"]
print(f"{state['steps']} updates taken, loss scale {state['loss_scale']}")
sys.exit((state["steps"], state["loss_scale"]) != (0, 65536 / 2**4))
END
}

for check in "${checks[@]}"; do
    "$check"
    echo "PASS $check"
done
