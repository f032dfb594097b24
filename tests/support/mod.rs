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

/// A path in `tests/fixtures`.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

/// The largest of some errors. It is NaN if any is, where a fold with `f64::max` would drop that one.
#[track_caller]
pub fn largest(errors: impl IntoIterator<Item = f64>) -> f64 {
    errors.into_iter().reduce(|most, next| if next > most || next.is_nan() { next } else { most }).expect("no values")
}

#[test]
fn the_largest_error_is_nan_wherever_one_stands() {
    assert_eq!(largest([0.1, 0.3, 0.2]), 0.3);
    for errors in [[f64::NAN, 0.1, 0.2], [0.1, -f64::NAN, 0.2], [0.1, 0.2, f64::NAN]] {
        assert!(largest(errors).is_nan(), "{errors:?}");
    }
}
