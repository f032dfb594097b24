#!/usr/bin/env bash
# Packs a built program with its docs, shell completions and licences, and prints the archive's path.
# For Windows it adds the shader compiler for DX12.
# Usage: package_release.sh PROGRAM FOLDER
set -euo pipefail

[ $# -eq 2 ] || { echo "usage: $0 PROGRAM FOLDER" >&2 && exit 2; }
checkout="$(cd "$(dirname "$0")/.." && pwd)"
program="$1"
target="$(rustc --print host-tuple)"
name="$("$program" --version | tr ' ' -)-$target"
stage="$2/$name"

mkdir -p "$stage/completions"
cp -R "$program" "$checkout"/{README.md,LICENSE-MIT,LICENSE-APACHE,docs} "$stage"
for pair in bash:yolotrain.bash zsh:_yolotrain fish:yolotrain.fish powershell:yolotrain.ps1; do
    "$program" completions "${pair%:*}" >"$stage/completions/${pair#*:}"
done

# The licences of the linked crates, and of the font in one of them, ask to travel with the program.
cargo tree --locked --manifest-path "$checkout/Cargo.toml" --edges normal,no-proc-macro --prefix none --format '{p} {l}' |
    tr -d '\r' | sed 's/ (\*)$//' | grep -v '^yolotrain ' | sort -u | while read -r crate version licence; do
    printf '\n======== %s %s (%s)\n' "$crate" "$version" "$licence"
    find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-${version#v}" -maxdepth 3 -type f \
        \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
done >"$stage/THIRD-PARTY-LICENSES.txt"

case "$target" in
*windows*)
    "$checkout/scripts/fetch_dxc.sh" "$stage"
    archive="$name.zip" pack=(7z a -bso0 -bsp0)
    ;;
*) archive="$name.tar.gz" pack=(tar -czf) ;;
esac
(cd "$2" && "${pack[@]}" "$archive" "$name" && rm -r "$name")
echo "$2/$archive"
