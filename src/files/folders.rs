//! Where the program keeps what it may lose (the cache) and what the user chose (the configuration).

use std::path::PathBuf;

fn folder(variable: &str, system: Option<PathBuf>) -> PathBuf {
    match std::env::var_os(variable) {
        Some(path) if !path.is_empty() => path.into(),
        _ if cfg!(test) => std::env::temp_dir().join(format!("yolotrain-tests-{variable}")),
        _ => system.unwrap_or_else(std::env::temp_dir).join("yolotrain"),
    }
}

/// `YOLOTRAIN_CACHE_DIR`, else `yolotrain` in the user's cache folder. It may not exist yet.
pub fn cache_dir() -> PathBuf {
    folder("YOLOTRAIN_CACHE_DIR", dirs::cache_dir())
}

/// `YOLOTRAIN_CONFIG_DIR`, else `yolotrain` in the user's configuration folder. It may not exist yet.
pub fn config_dir() -> PathBuf {
    folder("YOLOTRAIN_CONFIG_DIR", dirs::config_dir())
}
