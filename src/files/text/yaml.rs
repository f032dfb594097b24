//! YAML within limits on size, nesting and alias expansion. Of a repeated key the last wins, as in PyYAML.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned, DeserializeSeed};
use serde_yaml::Value;
use serde_yaml::value::{Tag, TaggedValue};

use crate::error::{Error, Result};

/// The largest YAML file, in bytes. A list of 20,000 class names takes about half of it.
pub const YAML_LIMIT: u64 = 1 << 20;
const MAX_DEPTH: usize = 32;
const MAX_BRACKETS: usize = 4096;
/// What a document may weigh once its aliases are expanded: its text, and [`NODE_BYTES`] for each value.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
const NODE_BYTES: usize = 80;

/// Parses a document. `origin` names the text in errors.
pub fn parse_yaml(text: &str, origin: &str) -> Result<Value> {
    let mut value = Value::from(Yaml::parse(text, origin)?.shape);
    value.apply_merge().map_err(|error| yaml_error(&error, origin))?;
    Ok(value)
}

/// Like [`parse_yaml`], straight into `T`: a value of the wrong type is reported with its line,
/// and a `String` field gets a scalar as it was written, even `007` or `true`.
pub fn parse_yaml_as<T: DeserializeOwned>(text: &str, origin: &str) -> Result<T> {
    Yaml::parse(text, origin)?.read(PhantomData)
}

/// A document that is within the limits.
pub struct Yaml<'a> {
    pub shape: Shape,
    text: String,
    origin: &'a str,
}

/// A value whose maps still have every entry that was written.
pub enum Shape {
    Scalar(Value),
    List(Vec<Shape>),
    Map(Vec<(Value, Shape)>),
    Tagged(Tag, Box<Shape>),
}

impl From<Shape> for Value {
    fn from(shape: Shape) -> Self {
        match shape {
            Shape::Scalar(value) => value,
            Shape::List(items) => Self::Sequence(items.into_iter().map(Self::from).collect()),
            Shape::Map(entries) => Self::Mapping(entries.into_iter().map(|(key, value)| (key, value.into())).collect()),
            Shape::Tagged(tag, value) => Self::Tagged(Box::new(TaggedValue { tag, value: (*value).into() })),
        }
    }
}

impl<'a> Yaml<'a> {
    /// Warns of repeated keys.
    pub fn parse(text: &str, origin: &'a str) -> Result<Self> {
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
        let text = text
            .split_inclusive('\n')
            .map(|line| if line.starts_with("```") { "\n" } else { line })
            .collect::<String>();
        let repeated = RefCell::default();
        let budget = Budget { bytes: &Cell::new(MAX_EXPANDED_BYTES), depth: 0, repeated: &repeated };
        let shape = budget.deserialize(serde_yaml::Deserializer::from_str(&text));
        let shape = shape.map_err(|error| yaml_error(&error, origin))?;
        let repeated = repeated.into_inner();
        if !repeated.is_empty() {
            let keys: Vec<_> = repeated.iter().take(5).map(|key| format!("`{key:.60}`")).collect();
            let more = if repeated.len() > keys.len() { ", ..." } else { "" };
            tracing::warn!("{origin}: a key is repeated ({}{more}), and the last wins; keep only one", keys.join(", "));
        }
        Ok(Self { shape, text, origin })
    }

    /// Reads the text again, for a reader that wants scalars as they were written.
    pub fn read<T>(&self, seed: impl for<'de> DeserializeSeed<'de, Value = T>) -> Result<T> {
        let parser = serde_yaml::Deserializer::from_str(&self.text);
        seed.deserialize(parser).map_err(|error| yaml_error(&error, self.origin))
    }
}

fn yaml_error(error: &serde_yaml::Error, origin: &str) -> Error {
    let line = error.location().map_or(String::new(), |at| format!(":{}", at.line()));
    let what = error.to_string();
    let cure = if what.contains("escape") || what.contains("hexadecimal") {
        "write Windows paths with / or in single quotes"
    } else if what.contains("limit") {
        "write it with less nesting and fewer aliases"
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

/// Builds a [`Shape`], and fails once it is too deep or too heavy.
#[derive(Clone, Copy)]
struct Budget<'a> {
    bytes: &'a Cell<usize>,
    depth: usize,
    /// The keys that some map has twice.
    repeated: &'a RefCell<BTreeSet<String>>,
}

impl Budget<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.bytes.get().checked_sub(bytes);
        self.bytes.set(left.ok_or_else(|| E::custom("aliases expand past the limit of 32 MiB"))?);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = Shape;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Shape, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format_args!("nested past the limit of {MAX_DEPTH} levels")));
        }
        self.spend(NODE_BYTES)?;
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! scalars {
    ($($visit:ident($($name:ident: $type:ty)?) => $value:expr),* $(,)?) => {
        $(fn $visit<E: de::Error>(self $(, $name: $type)?) -> Result<Shape, E> { Ok(Shape::Scalar($value.into())) })*
    };
}

impl<'de> de::Visitor<'de> for Budget<'_> {
    type Value = Shape;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any YAML value")
    }

    scalars! {
        visit_unit() => Value::Null,
        visit_none() => Value::Null,
        visit_bool(value: bool) => value,
        visit_f64(value: f64) => value,
        visit_i64(value: i64) => value,
        visit_u64(value: u64) => value,
        visit_i128(value: i128) => value.to_string(),
        visit_u128(value: u128) => value.to_string(),
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Shape, E> {
        self.spend(text.len()).map(|()| Shape::Scalar(text.into()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Shape, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect::<Result<_, _>>().map(Shape::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let mut map = Vec::new();
        while let Some((key, value)) = entries.next_entry_seed(self, self)? {
            map.push((Value::from(key), value));
        }
        let mut seen = HashSet::new();
        let again = map.iter().filter(|(key, _)| !seen.insert(key));
        let written = again.filter_map(|(key, _)| serde_yaml::to_string(key).ok());
        self.repeated.borrow_mut().extend(written.map(|key| key.trim().to_owned()));
        Ok(Shape::Map(map))
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<Shape, A::Error> {
        let (tag, content) = tagged.variant::<String>()?;
        self.spend(tag.len())?;
        let shape = de::VariantAccess::newtype_variant_seed(content, self)?;
        Ok(if tag.is_empty() { shape } else { Shape::Tagged(Tag::new(tag), shape.into()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_repeated_key_the_last_wins_at_any_depth() {
        let repeated = parse_yaml("a: [1]\nb: {c: 1, c: 2}\na: x\n", "f").unwrap();
        assert_eq!(repeated, parse_yaml("a: x\nb: {c: 2}", "f").unwrap());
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
}
