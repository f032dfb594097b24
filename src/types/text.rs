//! Text and YAML files, as people save them.

use std::cell::Cell;
use std::fmt;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use serde::de::{self, DeserializeOwned, DeserializeSeed};

use crate::error::{Error, Result};

/// The largest YAML file, in bytes. A list of 20,000 class names takes about half of it.
pub const YAML_LIMIT: u64 = 1 << 20;
/// How much of a file tells whether it is text.
const START_BYTES: usize = 4096;
const MAX_DEPTH: usize = 32;
const MAX_BRACKETS: usize = 4096;
/// What a document may weigh once its aliases are expanded: its text, and [`NODE_BYTES`] for each value.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
const NODE_BYTES: usize = 80;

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
    let is_text = |start: &[u8]| {
        let controls = decode_text(start.to_vec()).0.chars().filter(|c| c.is_control() && !c.is_whitespace()).count();
        if controls <= 16 + start.len() / 32 {
            return Ok(());
        }
        Err(Error::input(format!(
            "{}: not a text file; check the path, and unpack it if it is an archive",
            path.display()
        )))
    };
    let (text, guessed) = decode_text(read_if(path, limit, is_text)?);
    if guessed {
        tracing::warn!("{}: not UTF-8, so read as Windows-1252; if names look wrong, save it as UTF-8", path.display());
    }
    Ok(text)
}

/// Decodes UTF-8 or UTF-16, with or without a byte order mark, and ends lines with `\n`.
/// Anything else is taken for Windows-1252, and the flag is set.
pub fn decode_text(bytes: Vec<u8>) -> (String, bool) {
    let encoding = match (Encoding::for_bom(&bytes), bytes.as_slice()) {
        (Some((encoding, _)), _) => encoding,
        (None, [1..=255, 0, _, 0, ..]) => UTF_16LE,
        (None, [0, 1..=255, 0, _, ..]) => UTF_16BE,
        _ => UTF_8,
    };
    let (mut text, guessed) = if encoding == UTF_8 {
        match String::from_utf8(bytes) {
            Ok(text) => (text, false),
            Err(error) => (WINDOWS_1252.decode(error.as_bytes()).0.into_owned(), true),
        }
    } else {
        (encoding.decode(&bytes).0.into_owned(), false)
    };
    // Joining files leaves byte order marks in the middle, and `copy /a` ends a file with Ctrl-Z.
    if text.contains('\u{feff}') || text.ends_with('\u{1a}') {
        text.retain(|c| !matches!(c, '\u{feff}' | '\u{1a}'));
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    (text, guessed)
}

/// Parses YAML within limits on size, nesting and alias expansion. `origin` names the text in errors.
pub fn parse_yaml(text: &str, origin: &str) -> Result<serde_yaml::Value> {
    let mut value: serde_yaml::Value = parse_yaml_as(text, origin)?;
    value.apply_merge().map_err(|error| yaml_error(&error, origin))?;
    Ok(value)
}

/// Like [`parse_yaml`], straight into `T`: a value of the wrong type is reported with its line,
/// and a `String` field gets a scalar as it was written, even `007` or `true`.
pub fn parse_yaml_as<T: DeserializeOwned>(text: &str, origin: &str) -> Result<T> {
    parse_yaml_with(PhantomData, text, origin)
}

/// Like [`parse_yaml_as`], for a reader that has state.
pub fn parse_yaml_with<T>(seed: impl for<'de> DeserializeSeed<'de, Value = T>, text: &str, origin: &str) -> Result<T> {
    if text.len() as u64 > YAML_LIMIT {
        return Err(Error::input(format!(
            "{origin}: larger than the limit of 1 MiB for YAML; check that it is the right file"
        )));
    }
    check_brackets(text, origin)?;
    // YAML forbids tabs in indentation, so each becomes one step of it. Text from a web page has no-break spaces.
    let indents = text.lines().filter_map(|line| line.find(|c| c != ' ')).filter(|spaces| *spaces > 0);
    let text = text.replace('\t', &" ".repeat(indents.min().unwrap_or(4).min(8))).replace('\u{a0}', " ");
    // Pasted text may also keep its code fence.
    let text =
        text.split_inclusive('\n').map(|line| if line.starts_with("```") { "\n" } else { line }).collect::<String>();
    let budget = Budget { bytes: &Cell::new(MAX_EXPANDED_BYTES), depth: 0 };
    budget.deserialize(serde_yaml::Deserializer::from_str(&text)).map_err(|error| yaml_error(&error, origin))?;
    seed.deserialize(serde_yaml::Deserializer::from_str(&text)).map_err(|error| yaml_error(&error, origin))
}

fn yaml_error(error: &serde_yaml::Error, origin: &str) -> Error {
    let line = error.location().map_or(String::new(), |at| format!(":{}", at.line()));
    let what = error.to_string();
    let cure = if what.contains("escape") || what.contains("hexadecimal") {
        "write Windows paths with / or in single quotes"
    } else if what.contains("limit") {
        "write it with less nesting and fewer aliases"
    } else if what.contains("duplicate") {
        "keep one of the two"
    } else if ["unknown field", "missing field", "invalid type", "invalid value"].iter().any(|s| what.contains(s)) {
        "correct that entry"
    } else {
        "check the indentation, that each colon has a space after it, and that quotes and brackets are closed"
    };
    Error::input(format!("{origin}{line}: {what}; {cure}"))
}

/// The parser's time grows with the square of bracket nesting, so that is bounded before it starts.
fn check_brackets(text: &str, origin: &str) -> Result<()> {
    let (mut depth, mut opened, mut line) = (0usize, 0, 1);
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' => (depth, opened) = (depth + 1, opened + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'\n' => line += 1,
            _ => {}
        }
        if depth > MAX_DEPTH || opened > MAX_BRACKETS {
            let limits = format!("the limit of {MAX_DEPTH} levels or {MAX_BRACKETS} lists");
            return Err(Error::input(format!("{origin}:{line}: brackets pass {limits}; check that they are closed")));
        }
    }
    Ok(())
}

/// Walks a document without keeping it, and fails once it is too deep or too heavy.
#[derive(Clone, Copy)]
struct Budget<'a> {
    bytes: &'a Cell<usize>,
    depth: usize,
}

impl Budget<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.bytes.get().checked_sub(bytes);
        self.bytes.set(left.ok_or_else(|| E::custom("aliases expand past the limit of 32 MiB"))?);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format_args!("nested past the limit of {MAX_DEPTH} levels")));
        }
        self.spend(NODE_BYTES)?;
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! accept {
    ($($visit:ident($($type:ty)?)),*) => {
        $(fn $visit<E: de::Error>(self $(, _: $type)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> de::Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any YAML value")
    }

    accept!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    accept!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        de::VariantAccess::newtype_variant_seed(tagged.variant_seed(self)?.1, self)
    }
}

#[cfg(test)]
mod tests {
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
            wide(&windows, u16::to_le_bytes),
        ];
        for bytes in files {
            assert_eq!(decode_text(bytes), (clean.to_owned(), false));
        }
        assert_eq!(decode_text(b"caf\xe9".to_vec()), ("café".to_owned(), true));
    }

    #[test]
    fn tabs_indent_like_spaces() {
        assert_eq!(parse_yaml("a:\n\t-\tb\t\n", "f").unwrap(), parse_yaml("a: [b]", "f").unwrap());
    }

    #[test]
    fn a_syntax_error_names_the_file_and_line() {
        let error = parse_yaml("a: 1\nb: c: d\n", "data.yaml").unwrap_err();
        assert!(error.to_string().starts_with("data.yaml:2: "), "{error}");
    }

    #[test]
    fn documents_past_a_limit_are_refused() {
        let mut laughs = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
        for level in 1..12 {
            laughs += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
        }
        let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000));
        let hidden_brackets = "[\"]\",".repeat(100_000);
        for text in [laughs, wide, hidden_brackets, "[".repeat(100_000), "- ".repeat(1000), "a: &a [*a]".into()] {
            let error = parse_yaml(&text, "f").unwrap_err();
            assert!(error.to_string().contains("limit"), "{error}");
        }
    }

    #[test]
    fn a_binary_file_is_refused_by_its_start_and_long_text_is_read_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, (0..=255).collect::<Vec<u8>>().repeat(100)).unwrap();
        assert!(read_text(file.path(), YAML_LIMIT).unwrap_err().to_string().contains("not a text file"));
        let text = "a 猫 and a dog\n".repeat(1000);
        std::fs::write(&file, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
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
