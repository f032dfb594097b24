#!/usr/bin/env bash
# Gives the kernels that each kind of GPU would get to spirv-val, the validation layer, and Mesa's compilers for AMD and
# Intel. Fails on an invalid module or a spilled register. It needs no GPU, but the tools in ../shared/gpus.
# Usage: check_shaders.sh PROGRAM [MODEL...]
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 PROGRAM [MODEL...]" >&2 && exit 2; }
program="$(realpath "$1")" models=("${@:2}")
[ ${#models[@]} -gt 0 ] || models=(yolov5n yolov8n yolo11n yolo26n yolov7-tiny)
cd "$(dirname "$0")/.."
source scripts/tools.sh

work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
vulkan_tools
stand_ins "$work"
validation_layer "$work"
export YOLOTRAIN_CACHE_DIR="$work/cache" YOLOTRAIN_OFFLINE=1 XDG_RUNTIME_DIR="$work" MESA_SHADER_CACHE_DISABLE=true
failed=0

fail() {
    echo "FAIL $*"
    failed=1
}

# validate NAME MODELS VARIABLE...: makes the kernels for the GPU that the variables describe, in $work/NAME.
validate() {
    local name="$1" model module modules
    mkdir "$work/$name"
    for model in $2; do
        exec 3< <(exec env "${@:3}" HW_DRY=2 VK_DRIVER_FILES="$lavapipe" VK_LAYER_PATH="$work" VK_LOADER_DEBUG=layer \
            VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation:VK_LAYER_TEST_pretend YOLOTRAIN_DUMP_SHADERS="$work/$name" \
            "$program" doctor --cfg "$model" --device 0 2>&1)
        # No kernel runs, so doctor goes on to WGSL. Each line before that must get as far as a wrong result.
        sed '/^Device: .*WGSL/q' <&3 >"$work/log"
        kill "$!" 2>/dev/null || true
        if ! grep -q '^Device: .*WGSL' "$work/log" || grep '^  FAIL' "$work/log" | grep -v 'differs from the CPU'; then
            grep '^error' "$work/log" || true
            fail "$name: not all kernels of $model were made"
        fi
        # To the layer, work that never runs is still pending.
        if complaints "$work/log" 'Semaphores-03242|Buffer-00049|Buffers-00071|Pool-00040' | grep .; then
            fail "$name: the validation layer objects to $model"
        fi
    done
    modules=("$work/$name"/*.spv)
    for module in "${modules[@]}"; do
        "$checkers/bin/spirv-val" --target-env vulkan1.3 "$module" || fail "$name: ${module##*/} is invalid"
    done
    echo "$name: spirv-val has read ${#modules[@]} modules"
}

# compile NAME CHIP VARIABLE...: compiles NAME's kernels with the driver that the variables choose.
compile() {
    local plain
    # Debian 12's compilers know no cooperative matrices.
    mapfile -t plain < <(grep -L cooperative_matrix "$work/$1"/*.spv)
    env "${@:3}" "$work/stats" "${plain[@]}" >"$work/statistics"
    [ "$(grep -cE '"(Spilled VGPRs|Spill Count)":' "$work/statistics")" -eq ${#plain[@]} ] || fail "$2: no statistics"
    if grep -E '"(Spilled VGPRs|Spill Count)":[1-9]' "$work/statistics"; then
        fail "$2: those kernels spill"
    fi
    echo "$2: compiled ${#plain[@]} kernels"
}

amd() { compile "$1" "$2" RADV_FORCE_FAMILY="$2" VK_DRIVER_FILES="$(echo "$system_drivers"/radeon_icd*.json)"; }
intel() {
    compile "$1" "$2" I915_ID="$3" LD_PRELOAD="$work/fake_i915.so" \
        VK_DRIVER_FILES="$(echo "$system_drivers"/intel_icd*.json)"
}

some=HW_HIDE=VK_NV_cooperative_matrix2 none=HW_HIDE=VK_NV_cooperative_matrix2,VK_KHR_cooperative_matrix
# Only the convolutions differ between one vendor's GPUs, so one of them gets every model.
validate rdna3 "${models[*]}" HW_VENDOR=0x1002 HW_TYPE=2 HW_PLANE=32,64 HW_CMAT=16,16,16 HW_LDS=32768 "$some"
amd rdna3 gfx1100
amd rdna3 navi21
validate arc "${models[*]}" HW_VENDOR=0x8086 HW_TYPE=2 HW_PLANE=8,32 HW_CMAT=8,8,16 HW_LDS=49152 HW_PUSH=128 "$some"
intel arc a770 0x56a0
intel arc iris-xe 0x9a49
# With the most repeats that a timing can give, more kinds of kernels defer a pass.
eager=YOLOTRAIN_REPEATS=18
validate rdna2 "${models[0]}" HW_VENDOR=0x1002 HW_TYPE=2 HW_PLANE=32,64 "$none" "$eager"
amd rdna2 navi21
# Packed f16 is otherwise only made for a GPU on which it has won a timing.
validate amd-packed "${models[0]}" HW_VENDOR=0x1002 HW_TYPE=2 HW_PLANE=32,64 "$none" "$eager" YOLOTRAIN_PACKED_F16=1
# It is for the chips that have no matrix units. It spills on gfx1100, of whose 256 registers Mesa 22.3 uses 128.
for chip in navi10 navi21; do
    mkdir "$work/$chip"
    ASM="$work/$chip" amd amd-packed "$chip"
    grep -rqE 'v_pk_fmac?_f16' "$work/$chip" || fail "$chip: no kernel multiplies in packed f16"
done
validate xe2 "${models[0]}" HW_VENDOR=0x8086 HW_TYPE=1 HW_PLANE=16,32 HW_CMAT=8,16,16 HW_LDS=49152 "$some" "$eager"
intel xe2 iris-xe 0x9a49
validate nvidia "${models[0]}" HW_VENDOR=0x10de HW_TYPE=2 HW_PLANE=32,32 HW_CMAT=16,16,16 HW_LDS=49152 "$some"
exit "$failed"
