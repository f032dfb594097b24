//! Text and YAML files, as people save them.

mod yaml;

use std::io::Read;
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use unicode_normalization::UnicodeNormalization;
pub use yaml::{Shape, YAML_LIMIT, Yaml, parse_yaml, parse_yaml_as};

use crate::error::{Error, Result};

/// How much of a file tells whether it is text.
const START_BYTES: usize = 4096;
/// How much the detector sees after the first byte that is not ASCII. It is slow on the rest of a large file.
const SAMPLE_BYTES: usize = 1 << 18;
/// The detector takes its hint as a country's domain. With this one, a close call goes to Windows-1252.
const WESTERN: &[u8] = b"fr";

/// Reads a whole file of at most `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    read_if(path, limit, |_| Ok(()))
}

/// Reads on only if `accept` likes the start of the file.
fn read_if(path: &Path, limit: u64, accept: impl Fn(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
    let too_large = || {
        let limit = if limit >= 1 << 20 { format!("{} MiB", limit >> 20) } else { format!("{limit} bytes") };
        Error::input(format!("{}: larger than the limit of {limit}; check that it is the right file", path.display()))
    };
    let file = std::fs::File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    if length > limit {
        return Err(too_large());
    }
    // Pipes report no length, so the read itself is bounded too.
    let (mut file, mut bytes) = (file.take(limit.saturating_add(1)), Vec::with_capacity(START_BYTES));
    file.by_ref().take(START_BYTES as u64).read_to_end(&mut bytes).map_err(|cause| Error::reading(path, cause))?;
    accept(&bytes)?;
    if bytes.len() == START_BYTES {
        let rest = (length as usize + 1).saturating_sub(START_BYTES);
        bytes.try_reserve_exact(rest).map_err(|_| Error::reading(path, "there is not enough memory"))?;
        file.read_to_end(&mut bytes).map_err(|cause| Error::reading(path, cause))?;
    }
    if bytes.len() as u64 > limit { Err(too_large()) } else { Ok(bytes) }
}

/// Reads a text file of at most `limit` bytes; see [`decode_text`].
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let is_text =
        |start: &[u8]| check_text(start).map_err(|fault| Error::input(format!("{}: {fault}", path.display())));
    let (text, doubt) = decode_text(&read_if(path, limit, is_text)?, None);
    if let Some(doubt) = doubt {
        tracing::warn!("{}: {doubt}; if names look wrong, save it as UTF-8", path.display());
    }
    Ok(text)
}

/// Refuses a file that has more than a stray null character near its start.
pub fn check_text(bytes: &[u8]) -> Result<(), &'static str> {
    if UTF_8.decode(&bytes[..bytes.len().min(START_BYTES)]).0.matches('\0').count() > 3 {
        return Err(
            "not a text file, or UTF-16 without a byte order mark; check the path, unpack it if it is an archive, or save it as UTF-8",
        );
    }
    Ok(())
}

/// The text with `\n` for each line end, and why it may not be what was written.
///
/// `encoding_rs` follows a byte order mark, else the encoding that the file `declared`, else `chardetng`'s.
pub fn decode_text(bytes: &[u8], declared: Option<&'static Encoding>) -> (String, Option<String>) {
    let sample = &bytes[..bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE_BYTES)];
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, sample.len() == bytes.len());
    let (text, encoding, malformed) =
        declared.unwrap_or(detector.guess(Some(WESTERN), Utf8Detection::Allow)).decode(bytes);
    let doubt = match (malformed, declared.is_none() && encoding.output_encoding() != UTF_8) {
        (true, _) => Some(format!("some of it is not valid {}", encoding.name())),
        (false, true) => Some(format!("not UTF-8, so read as {}", encoding.name())),
        (false, false) => None,
    };
    (tidy(text.into_owned()), doubt)
}

/// A name as it is compared: in lower case, and in one form however its letters were composed.
pub fn folded(name: &str) -> String {
    if name.is_ascii() { name.to_ascii_lowercase() } else { name.nfkc().collect::<String>().to_lowercase() }
}

fn tidy(mut text: String) -> String {
    // Joining files leaves byte order marks in the middle, and `copy /a` ends a file with Ctrl-Z.
    if text.contains('\u{feff}') || text.ends_with('\u{1a}') {
        text.retain(|c| !matches!(c, '\u{feff}' | '\u{1a}'));
    }
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

#[cfg(test)]
mod tests {
    use encoding_rs::{GBK, SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

    use super::*;

    #[test]
    fn encodings_and_line_ends_give_the_same_text() {
        let clean = "a: é # 🐈\nb: 2\n";
        let windows = clean.replace('\n', "\r\n");
        let wide = |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
        let marked = format!("\u{feff}{windows}");
        let files = [
            marked.clone().into_bytes(),
            clean.replace('\n', "\r").into_bytes(),
            wide(&marked, u16::to_le_bytes),
            wide(&marked, u16::to_be_bytes),
        ];
        for bytes in files {
            assert_eq!(decode_text(&bytes, None), (clean.to_owned(), None));
        }
    }

    #[test]
    fn names_in_a_windows_code_page_are_read_and_the_code_page_is_named() {
        let western =
            ["café", "piñata, niño", "Größe, Käfer", "maçã, pão", "blåbær, rød", "œuf, 5 €", "’", "À, É", "città"];
        let others = [
            (GBK, "安全帽, 行人, 汽车, 自行车, 摩托车, 红绿灯"),
            (WINDOWS_1251, "кошка, собака, человек, машина"),
            (SHIFT_JIS, "ねこ, いぬ, 自動車, トラック"),
        ];
        let mut wrong = Vec::new();
        for (encoding, names) in western.map(|names| (WINDOWS_1252, names)).into_iter().chain(others) {
            let text = format!("train: images/train\nnames: [{names}]\n");
            let found = decode_text(&encoding.encode(&text).0, None);
            let doubt = format!("not UTF-8, so read as {}", encoding.name());
            wrong.extend((found != (text, Some(doubt))).then_some(found));
        }
        assert_eq!(wrong, []);
    }

    #[test]
    fn a_stray_byte_far_into_utf_8_is_reported() {
        let bytes = ["é".repeat(SAMPLE_BYTES).as_bytes(), b"\xff"].concat();
        assert_eq!(decode_text(&bytes, None).1.unwrap(), "some of it is not valid UTF-8");
    }

    #[test]
    fn utf_16_without_a_mark_is_refused_by_name() {
        let wide: Vec<_> = "nc: 1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(check_text(&wide).unwrap_err().contains("UTF-16 without a byte order mark"));
    }

    #[test]
    fn a_binary_file_is_refused_by_its_start_and_long_text_is_read_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, (0..=255).collect::<Vec<u8>>().repeat(100)).unwrap();
        assert!(read_text(file.path(), YAML_LIMIT).unwrap_err().to_string().contains("not a text file"));
        let text = "a 猫 and a dog\n".repeat(1000);
        std::fs::write(&file, format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            .unwrap();
        assert_eq!(read_text(file.path(), YAML_LIMIT).unwrap(), text);
    }

    #[test]
    fn a_file_past_its_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "12345").unwrap();
        assert_eq!(read_text(file.path(), 5).unwrap(), "12345");
        assert!(read_text(file.path(), 4).unwrap_err().to_string().contains("limit of 4 bytes"));
    }
}
