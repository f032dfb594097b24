//! A data.yaml as a tree of text: common slips are mended, and no scalar is taken for a number or a boolean.

use std::fmt::{self, Write};

use serde::de::{self, Deserialize, DeserializeSeed};
use serde_yaml::Value;

use crate::error::Result;
use crate::types::text::{parse_yaml_as, parse_yaml_with};

#[derive(Debug, PartialEq)]
pub enum Node {
    /// What YAML takes for null, as it was written: nothing, `~` or `null`.
    Null(String),
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let text = mend(text);
        // The parser gives a scalar as written only when asked for a string, so a first pass finds the shape.
        match parse_yaml_as(&text, origin)? {
            Value::Null => Ok(Self::Map(Vec::new())),
            shape => parse_yaml_with(Shaped(&shape), &text, origin),
        }
    }

    /// A scalar as it was written.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Null(text) | Self::Text(text) => Some(text),
            Self::List(_) | Self::Map(_) => None,
        }
    }
}

/// Mends slips line by line, so that line numbers hold.
fn mend(text: &str) -> String {
    let mut mended = String::with_capacity(text.len());
    for line in text.lines() {
        let known = |key: &str| {
            let index = !key.trim().is_empty() && key.trim().bytes().all(|byte| byte.is_ascii_digit());
            index || super::KEYS.iter().any(|known| key.trim_end().eq_ignore_ascii_case(known))
        };
        // `0:cat` and `nc:3` lack the space that makes them pairs; an IME types a full-width colon.
        let line = match line.split_once([':', '：']) {
            Some((key, value)) if known(key) => format!("{key}: {value}"),
            _ => line.to_owned(),
        };
        // Word processors curl quotes.
        let curled = [": “", ":  “", "[“", "- “", ": ‘", ":  ‘", "[‘", "- ‘"].iter().any(|start| line.contains(start));
        let line =
            if curled && !line.contains(['"', '\'']) { line.replace(['“', '”', '‘', '’'], "\"") } else { line };
        // In double quotes, the `\t` of `"data\train"` would be a tab.
        let line = if has_windows_path(&line) { line.replace('\\', "/") } else { line };
        let _ = writeln!(mended, "{line}");
    }
    mended
}

/// Whether a backslash in double quotes is anything but an escape that a YAML writer would put in a path or name.
fn has_windows_path(line: &str) -> bool {
    let Some((_, mut rest)) = line.split_once('"') else { return false };
    while let Some((_, after)) = rest.split_once('\\') {
        let hex =
            |digits: usize| after.get(1..=digits).is_some_and(|code| code.bytes().all(|byte| byte.is_ascii_hexdigit()));
        match after.as_bytes() {
            [b'"', more @ ..] if more.contains(&b'"') => {}
            [] => return false,
            [b'\\' | b'/', ..] => {}
            [b'x', ..] if hex(2) => {}
            [b'u', ..] if hex(4) => {}
            [b'U', ..] if hex(8) => {}
            _ => return true,
        }
        rest = &after[1..];
    }
    false
}

/// Reads the node that has this shape.
struct Shaped<'a>(&'a Value);

impl<'de> DeserializeSeed<'de> for Shaped<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        match self.0 {
            Value::Sequence(_) => deserializer.deserialize_seq(self),
            Value::Mapping(_) => deserializer.deserialize_map(self),
            Value::Tagged(tagged) => Shaped(&tagged.value).deserialize(deserializer),
            Value::Null => String::deserialize(deserializer).map(Node::Null),
            _ => String::deserialize(deserializer).map(Node::Text),
        }
    }
}

impl<'de> de::Visitor<'de> for Shaped<'_> {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list or a map")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let mut list = Vec::new();
        for shape in self.0.as_sequence().into_iter().flatten() {
            list.extend(items.next_element_seed(Shaped(shape))?);
        }
        Ok(Node::List(list))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut map = Vec::new();
        for (_, shape) in self.0.as_mapping().into_iter().flatten() {
            map.extend(entries.next_entry_seed(std::marker::PhantomData::<String>, Shaped(shape))?);
        }
        Ok(Node::Map(map))
    }
}
