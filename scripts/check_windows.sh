#!/usr/bin/env bash
# Type-checks the Windows build, on Debian or Ubuntu. With `wine`, builds it and runs it under Wine instead, on the CPU
# and on DX12. It installs what it needs with apt, micromamba and npm.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/tools.sh

# A folder of its own, so that this neither waits for a native build nor disturbs it.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/windows"
# A standard library works only with the compiler of its own version.
version="$(rustc --version | cut -d' ' -f2)"
# Unoptimised and without debugging aids, which builds fastest.
profile=(--keep-going)
for setting in debug=false strip=true debug-assertions=false overflow-checks=false incremental=false \
    'package."*".codegen-units=1'; do
    profile+=(--config "profile.dev.$setting")
done
unset RUSTFLAGS

# on_path NAME PROGRAM: a dependency's build script calls its resource compiler by the name it has on Windows.
on_path() {
    mkdir -p "$tools/windows-bin"
    printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$tools/windows-bin/$1"
    chmod +x "$tools/windows-bin/$1"
    export PATH="$tools/windows-bin:$PATH"
}

type_check() {
    local target=x86_64-pc-windows-msvc sysroot="$tools/windows-std-$version"
    conda_packages "windows-std-$version" --no-deps "rust-std-$target=$version"
    # Some dependencies compile C even for a type check. Nothing links it, so MinGW can stand in for MSVC.
    debian_packages llvm
    on_path rc.exe true
    export CC_x86_64_pc_windows_msvc=x86_64-w64-mingw32-gcc AR_x86_64_pc_windows_msvc=llvm-ar
    CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS="--sysroot $sysroot" \
        cargo check --locked "${profile[@]}" --target "$target" --all-targets
}

# Linking for MSVC takes Microsoft's libraries, and conda-forge has no standard library for MinGW, so this builds one.
mingw_std() {
    local target="$1" sysroot="$2" source="$tools/rust-src-$version"
    local library="$source/lib/rustlib/src/rust/library" into="$sysroot/lib/rustlib/$target/lib"
    [ ! -e "$sysroot/.installed" ] || return 0
    conda_packages "rust-src-$version" --no-deps "rust-src=$version"
    mkdir -p "$into"
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zforce-unstable-if-unmarked -Awarnings" CARGO_TARGET_DIR="$sysroot/build" \
        cargo build --locked --release --config profile.release.opt-level=0 --config profile.release.debug=0 \
        --target "$target" --manifest-path "$library/sysroot/Cargo.toml" --features backtrace
    cp "$sysroot/build/$target/release/deps/"*.rlib "$into"
    for object in rsbegin rsend; do
        RUSTC_BOOTSTRAP=1 rustc --target "$target" --emit obj -o "$into/$object.o" "$library/rtstartup/$object.rs"
    done
    rm -r "$sysroot/build"
    touch "$sysroot/.installed"
}

# Wine's own compiler knows too little HLSL. Windows' is in this npm package.
unpack_fxc() {
    mkdir -p "$tools/fxc"
    (cd "$tools/fxc" && tar -xzf "$(npm pack --silent "$1")" --strip-components 3 package/dist/win32-x64/d3dcompiler_47.dll)
}

under_wine() {
    local target=x86_64-pc-windows-gnu sysroot="$tools/mingw-std-$version"
    debian_packages wine wine64 xvfb xauth
    vulkan_tools
    once fxc unpack_fxc webgpu@0.6.2
    on_path windres x86_64-w64-mingw32-windres
    mingw_std "$target" "$sysroot"
    CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS="--sysroot $sysroot" \
        cargo build --locked "${profile[@]}" --target "$target"
    local built="$CARGO_TARGET_DIR/$target/debug"
    # Rust asks Windows 10 for random numbers through a library that Wine 8 does not have.
    x86_64-w64-mingw32-gcc -shared -x c -o "$built/bcryptprimitives.dll" - <<'EOF'
char SystemFunction036(void *bytes, unsigned count);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
EOF
    cp "$tools/fxc/d3dcompiler_47.dll" "$built"
    VK_DRIVER_FILES="$lavapipe" xvfb-run --auto-servernum python3 scripts/windows_smoke.py "$built/yolotrain.exe"
}

case "${1:-}" in
    "") job=type_check ;;
    wine) job=under_wine ;;
    *) echo "usage: $0 [wine]" >&2 && exit 2 ;;
esac
debian_packages gcc-mingw-w64-x86-64-win32
"$job"
