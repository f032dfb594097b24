//! Where the tests' files are, and a comparison that all of them share.

use std::path::{Path, PathBuf};

/// A path in `tests/fixtures`.
pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

/// A path in `../shared`, the folder of reference data beside the checkout. Mark a test that calls this with
/// `#[cfg_attr(not(has_shared), ignore = "needs ../shared")]`.
#[track_caller]
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    if !path.exists() {
        lacking(&path.display().to_string());
    }
    path
}

/// Fails a test that was run without something that it needs. It never passes for lack of work.
#[track_caller]
pub fn lacking(what: &str) -> ! {
    panic!(
        "this test needs what this machine lacks: {what}; to have such tests ignored, list what it does have in \
         YOLOTRAIN_TEST_WITH, as docs/testing.md describes"
    )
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
