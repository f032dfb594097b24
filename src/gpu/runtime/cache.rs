//! Translated kernels on disk, a file each with a checksum. A damaged or unwritable cache only costs a translation.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::files::{atomic, folders};

/// Two installed versions that take turns should not evict each other.
const BUILDS_KEPT: usize = 4;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = folders::cache_dir().join("kernels");
    let folder = root.join(build_id());
    if !folder.exists() {
        forget_old_builds(&root);
    }
    if let Err(cause) = fs::create_dir_all(&folder) {
        tracing::warn!("compiled kernels will not be kept: {}: {cause}", folder.display());
    }
    folder
});

/// Names this very executable, since kernels change between builds of one version.
pub fn build_id() -> String {
    let stamp = std::env::current_exe().and_then(fs::metadata).map(|file| (file.len(), file.modified().ok()));
    format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), xxh3_64(format!("{stamp:?}").as_bytes()))
}

/// The code kept under the name `file`, else what `translate` gives. `YOLOTRAIN_DUMP_SHADERS` names a folder that
/// gets a plain copy.
pub fn code(file: &str, translate: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let code = kept_or(&FOLDER.join(file), translate)?;
    if let Some(folder) = std::env::var_os("YOLOTRAIN_DUMP_SHADERS") {
        atomic::replace(&Path::new(&folder).join(file), |out| out.write_all(&code))?;
    }
    Ok(code)
}

fn kept_or(path: &Path, translate: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let kept = fs::read(path).unwrap_or_default();
    if let Some((code, _)) = kept.split_last_chunk().filter(|(code, sum)| xxh3_64(code).to_le_bytes() == **sum) {
        return Ok(code.to_vec());
    }
    let code = translate()?;
    // No rename is needed: to another process, half a file is a damaged one.
    if let Err(cause) = fs::write(path, [&code[..], &xxh3_64(&code).to_le_bytes()].concat()) {
        tracing::debug!("{}: not kept: {cause}", path.display());
    }
    Ok(code)
}

fn forget_old_builds(root: &Path) {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let mut builds: Vec<_> = entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
    builds.sort();
    for (_, path) in builds.iter().rev().skip(BUILDS_KEPT - 1) {
        let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_file_is_used_and_a_damaged_one_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.spv");
        let get = |fresh: &[u8]| kept_or(&path, || Ok(fresh.to_vec())).unwrap();
        assert_eq!([get(b"first"), get(b"second")], [b"first", b"first"]);
        let whole = fs::read(&path).unwrap();
        for damaged in [&[b"F", &whole[1..]].concat(), &whole[..whole.len() - 1], &[]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!([get(b"again"), get(b"other")], [b"again", b"again"]);
        }
    }
}
