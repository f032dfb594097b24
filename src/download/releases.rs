//! The release weights that are known by name.

use super::catalog::{MB, Source};

/// The weights that were published together.
struct Release {
    folders: &'static [&'static str],
    /// Whose work they are, as a possessive.
    authors: &'static str,
    licence: &'static str,
    /// Each name, with its file's SHA-256 if that is known.
    files: &'static [(&'static str, Option<&'static str>)],
}

const YOLOV5: Release = Release {
    folders: &["https://github.com/ultralytics/yolov5/releases/download/v7.0"],
    authors: "Ultralytics'",
    licence: "GPL-3.0",
    files: &[
        ("yolov5n", Some("4f180cf23ba0717ada0badd6c685026d73d48f184d00fc159c2641284b2ac0a3")),
        ("yolov5s", Some("8b3b748c1e592ddd8868022e8732fde20025197328490623cc16c6f24d0782ee")),
        ("yolov5m", Some("61d933360ba5a7733a36764996c800287d973889d875227f5beedd2473a97a56")),
        ("yolov5l", Some("2f603b7354c25454d1270663a14d8ddc1eea98e5eebc1d84ce0c6e3150fa155f")),
        ("yolov5x", Some("9f27a794fa0308e2606f90565164571d6f0a0ba18a3ce2e5e5d323b71c157859")),
        ("yolov5n6", Some("496c05a2b991da15acc6c4408c63da287f2513a46c6756618776d4dd71170781")),
        ("yolov5s6", Some("95bda9019ada63f37338308d0c81a66047a6fbaba061abaff271ba9334cf2a6f")),
        ("yolov5m6", Some("7afe7fa0f29a8351467200a2a5a33c7996d1155ed6636c7edd8ca70b14951c64")),
        ("yolov5l6", Some("b357b77f646b0190912985937c44e2923441369d5fda69ba86da2aa919212618")),
        ("yolov5x6", Some("257c991b216d625427dc4d9c7c76d6c6d93cf3732797538da34bdc02f97bfef0")),
    ],
};

const ULTRALYTICS: Release = Release {
    folders: &["https://github.com/ultralytics/assets/releases/download/v8.4.0"],
    authors: "Ultralytics'",
    licence: "AGPL-3.0",
    files: &[
        ("yolov8n", Some("f59b3d833e2ff32e194b5bb8e08d211dc7c5bdf144b90d2c8412c47ccfc83b36")),
        ("yolov8s", Some("1f47a78bf100391c2a140b7ac73a1caae18c32779be7d310658112f7ac9aa78a")),
        ("yolov8m", Some("5d4a90cdc7a21786cc59cd19778e9eafff836df9e2da32524737c7ee6efe4fe5")),
        ("yolov8l", Some("64c9115303f6a25575f82200d1b22ec409fa6bd7d08d0313884fc20d919478cd")),
        ("yolov8x", Some("3df4ada6b4dad6d657868f2fdf7faecfb34dcfccf3a25c4b82079064718524c8")),
        ("yolo11n", Some("0ebbc80d4a7680d14987a577cd21342b65ecfd94632bd9a8da63ae6417644ee1")),
        ("yolo11s", Some("85a76fe86dd8afe384648546b56a7a78580c7cb7b404fc595f97969322d502d5")),
        ("yolo11m", Some("d5ffc1a674953a08e11a8d21e022781b1b23a19b730afc309290bd9fb5305b95")),
        ("yolo11l", Some("9ebd0e09d59811db4b1d61e2bc6730649608b1ac47f8dd01e2da6bca7c20023f")),
        ("yolo11x", Some("7bc158aa95c0ebfdd87f70f01653c1131b93e92522dbe15c228bcd742e773a24")),
        ("yolo26n", Some("9b09cc8bf347f0fc8a5f7657480587f25db09b34bf33b0652110fb03a8ad4fef")),
        ("yolo26s", Some("646f8bc3fe0a656803d95c294f7852321748cb29d13466a1af8862e2db384a1b")),
        ("yolo26m", Some("401cea9ab23ad19246ff7744859816bc599f350e93c9dd30367b6f0a0745d0b7")),
        ("yolo26l", Some("9fe3c544f2b19bebad7ea41e76d7ad3d88b7c2f10d11d24430c5311f6b32db26")),
        ("yolo26x", Some("9fdd44a31c504547ffb81d2c6d9e6dac3493c8eaa8b0398d3f43bae6c7003e92")),
        ("yolov5nu", None),
        ("yolov5su", None),
        ("yolov5mu", None),
        ("yolov5lu", None),
        ("yolov5xu", None),
    ],
};

const YOLOV7: Release = Release {
    folders: &["https://github.com/WongKinYiu/yolov7/releases/download/v0.1"],
    authors: "the YOLOv7 authors'",
    licence: "GPL-3.0",
    files: &[
        ("yolov7-tiny", Some("0fa1423606133c06362ec716029dade1169d5631e83195b75d8efa66d2ee0b77")),
        ("yolov7", Some("d1ac3c74eb96a3eec77949c0f37a06bc272756606ff011d9353f7abff4e0c71d")),
        ("yolov7x", Some("4873202bc3fa8b1d4c4865a37b7c61ce7b7b1cdbe6f31017c33be2bd11826e98")),
        ("yolov7_training", None),
        ("yolov7x_training", None),
    ],
};

const RELEASES: [Release; 3] = [YOLOV5, ULTRALYTICS, YOLOV7];

pub fn release_names() -> impl Iterator<Item = &'static str> {
    RELEASES.into_iter().flat_map(|release| release.files).map(|(name, _)| *name)
}

/// The `.pt` file of this name, and a line on its licence.
pub fn find(name: &str) -> Option<(Source, String)> {
    RELEASES.into_iter().find_map(|Release { folders, authors, licence, files }| {
        let &(_, sha256) = files.iter().find(|(known, _)| *known == name)?;
        // The size is that of the largest.
        let source = Source { file: format!("{name}.pt"), folders, sha256, bytes: 300 * MB, growth: 0 };
        Some((source, format!("{name}.pt is {authors} work and carries their licence ({licence}), not this program's")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_leads_to_its_own_familys_release() {
        for (name, folder, licence) in [
            ("yolov5s", "ultralytics/yolov5/releases/download/v7.0", "(GPL-3.0)"),
            ("yolov5su", "ultralytics/assets/releases/download/v8.4.0", "(AGPL-3.0)"),
            ("yolo26x", "ultralytics/assets/releases/download/v8.4.0", "(AGPL-3.0)"),
            ("yolov7-tiny", "WongKinYiu/yolov7/releases/download/v0.1", "(GPL-3.0)"),
        ] {
            let (source, line) = find(name).unwrap();
            assert!(source.folders[0].ends_with(folder) && line.contains(licence), "{name}");
        }
    }
}
