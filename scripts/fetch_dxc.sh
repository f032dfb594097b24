#!/usr/bin/env bash
# Puts Microsoft's shader compiler for DX12 into a folder, with its licences. It needs curl and 7z.
# Usage: fetch_dxc.sh FOLDER
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 FOLDER" >&2 && exit 2; }

address=https://github.com/microsoft/DirectXShaderCompiler/releases/download/v1.8.2505.1/dxc_2025_07_14.zip
sha256=9ad895a6b039e3a8f8c22a1009f866800b840a74b50db9218d13319e215ea8a4
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

curl --fail --silent --show-error --location --retry 3 --output "$work/dxc.zip" "$address"
(cd "$work" && sha256sum --check --quiet <<<"$sha256 *dxc.zip" && 7z x -bso0 -bsp0 dxc.zip)
cp "$work/bin/x64/dxcompiler.dll" "$1"
cat "$work"/LICENSE-{LLVM,MIT}.txt >"$1/dxcompiler-LICENSES.txt"
