//! Finds what some tests need, and says so when it is missing.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Reports that the current test cannot run. Under `YOLOTRAIN_NO_SKIP`, which CI sets, that is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("YOLOTRAIN_NO_SKIP").is_none(), "this test may not be skipped: {reason}");
    let thread = std::thread::current();
    // The harness captures `eprintln!`, but not a direct write.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

/// A path in `../shared`, the folder of reference data beside the checkout. Skips the test if it is missing.
pub fn shared(path: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    if !path.exists() {
        skip(&format!("{} is missing", path.display()));
        return None;
    }
    Some(path)
}
