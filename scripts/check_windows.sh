#!/usr/bin/env bash
# Type-checks the Windows build, on Debian or Ubuntu. With `wine`, builds it and runs its CPU path under Wine instead.
# It installs what it needs with apt and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

# A folder of its own, so that this neither waits for a native build nor disturbs it.
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}/windows"
tools="${YOLOTRAIN_CI_TOOLS:-$HOME/.cache/yolotrain-tools}"
# A standard library works only with the compiler of its own version.
version="$(rustc --version | cut -d' ' -f2)"
# Unoptimised and without debugging aids, which builds fastest.
profile=(--keep-going)
for setting in debug=false strip=true debug-assertions=false overflow-checks=false incremental=false \
    'package."*".codegen-units=1'; do
    profile+=(--config "profile.dev.$setting")
done
unset RUSTFLAGS

# need PROGRAM PACKAGE...: installs the Debian packages unless the program is there.
need() {
    ! command -v "$1" >/dev/null || return 0
    shift
    local sudo=()
    [ "$(id -u)" -eq 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# conda_package NAME FOLDER: installs this compiler's version of the package there, once.
conda_package() {
    [ ! -e "$2/.installed" ] || return 0
    micromamba create --yes --quiet --no-deps --prefix "$2" --channel conda-forge "$1=$version"
    touch "$2/.installed"
}

# on_path NAME PROGRAM: a dependency's build script calls its resource compiler by the name it has on Windows.
on_path() {
    mkdir -p "$tools/windows-bin"
    printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$tools/windows-bin/$1"
    chmod +x "$tools/windows-bin/$1"
    export PATH="$tools/windows-bin:$PATH"
}

type_check() {
    local target=x86_64-pc-windows-msvc sysroot="$tools/windows-std-$version"
    conda_package "rust-std-$target" "$sysroot"
    # Some dependencies compile C even for a type check. Nothing links it, so MinGW can stand in for MSVC.
    need llvm-ar llvm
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
    conda_package rust-src "$source"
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

under_wine() {
    local target=x86_64-pc-windows-gnu sysroot="$tools/mingw-std-$version"
    need wine wine wine64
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
    python3 scripts/windows_smoke.py "$built/yolotrain.exe"
}

case "${1:-}" in
    "") job=type_check ;;
    wine) job=under_wine ;;
    *) echo "usage: $0 [wine]" >&2 && exit 2 ;;
esac
need x86_64-w64-mingw32-gcc gcc-mingw-w64-x86-64-win32
"$job"
