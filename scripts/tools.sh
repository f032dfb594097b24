# shellcheck shell=bash
# Installs what the checks need, on Debian or Ubuntu with micromamba. The other scripts source it from the checkout's root.

tools="${YOLOTRAIN_CI_TOOLS:-$HOME/.cache/yolotrain-tools}"

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

debian_packages() {
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# once NAME COMMAND...: runs a command that installs into $tools/NAME, unless that very command already has.
once() {
    local folder="${tools:?}/$1"
    shift
    [ "$(cat "$folder/.installed" 2>/dev/null)" != "$*" ] || return 0
    rm -rf "$folder"
    "$@"
    echo "$*" >"$folder/.installed"
}

# conda_packages NAME PACKAGE...: installs them into $tools/NAME.
conda_packages() {
    once "$1" micromamba create --yes --quiet --prefix "$tools/$1" --channel conda-forge "${@:2}"
}

virtual_environment() {
    python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Sets $python to one with the linters and the readers that the scripts use.
# shellcheck disable=SC2034
python_tools() {
    debian_packages python3-venv
    once python virtual_environment ruff mypy numpy onnx onnxruntime opencv-python-headless safetensors tensorboard \
        pycocotools msgpack
    python="$tools/python/bin/python"
}

# Sets $lavapipe to a software driver that has cooperative matrices, which Debian 12's has not, and $checkers to the
# folder of spirv-val, the validation layer and the linters.
# shellcheck disable=SC2034
vulkan_tools() {
    debian_packages libvulkan1 mesa-vulkan-drivers
    conda_packages vulkan mesa-lavapipe
    conda_packages checkers vulkan-validation-layers libvulkan-headers spirv-tools actionlint shellcheck
    lavapipe="$tools/vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json" checkers="$tools/checkers"
    system_drivers=/usr/share/vulkan/icd.d
    system_lavapipe="$(echo "$system_drivers"/lvp_icd*.json)"
}

# validation_layer FOLDER: writes the validation layer's manifest there, with the whole path of its library.
validation_layer() {
    sed "s|\"libVkLayer|\"$checkers/lib/libVkLayer|" "$checkers"/share/vulkan/explicit_layer.d/*validation.json \
        >"$1/validation.json"
}

# complaints LOG [PATTERN]: prints what the validation layer reported, but for what matches the pattern. The log must
# be of a run with VK_LOADER_DEBUG=layer, which shows that the layer was there.
complaints() {
    grep -q 'Insert instance layer.*VK_LAYER_KHRONOS_validation' "$1" || echo "the validation layer was not loaded"
    # wgpu's SPIR-V for WGSL gives shared arrays a stride, which Vulkan forbids and wgpu's own validation lets pass.
    awk -v allowed="${2:-^$}" '/^Device: / { wgsl = /WGSL/ }
        /Validation Error/ && $0 !~ allowed && !(wgsl && /StandaloneSpirv-None-10684/) { print; getline; print }' "$1"
}

# stand_ins FOLDER: builds the tools of ../shared/gpus there. Their Vulkan layer, VK_LAYER_TEST_pretend, makes a
# driver describe itself as another GPU. Call vulkan_tools first.
stand_ins() {
    local source=../shared/gpus
    debian_packages libdrm-dev
    cp "$source/layer/pretend.json" "$1"
    gcc -shared -fPIC -I"$checkers/include" "$source/pretend.c" -o "$1/libpretend.so"
    gcc -shared -fPIC -I/usr/include/libdrm "$source/fake_i915.c" -o "$1/fake_i915.so"
    gcc -I"$checkers/include" "$source/stats.c" -o "$1/stats" -l:libvulkan.so.1
}
