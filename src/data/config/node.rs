//! A data.yaml as a tree of text: common slips are mended, and no scalar is taken for a number or a boolean.

use std::collections::HashSet;
use std::fmt::{self, Write};

use serde::de::{self, Deserialize, DeserializeSeed};
use serde_yaml::Value;

use crate::error::Result;
use crate::files::text::{Shape, Yaml};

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
        let yaml = Yaml::parse(&text, origin)?;
        match &yaml.shape {
            Shape::Scalar(Value::Null) => Ok(Self::Map(Vec::new())),
            shape => yaml.read(Shaped(shape)),
        }
    }

    /// The value of the first of these keys that a map sets, in any case.
    pub fn get(&self, keys: &[&str]) -> Option<&Self> {
        let Self::Map(pairs) = self else { return None };
        let given = |key: &&str| {
            pairs.iter().find(|(name, node)| name.eq_ignore_ascii_case(key) && !matches!(node, Self::Null(_)))
        };
        keys.iter().find_map(given).map(|(_, node)| node)
    }

    /// The items of a list. Anything else is a list of itself.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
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
    let mut among_names = false;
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
        if let Some((key, value)) = line.split_once(':').filter(|_| line.starts_with(char::is_alphabetic)) {
            among_names = key.trim_end().eq_ignore_ascii_case("names") && !value.trim_start().starts_with('"');
        }
        // In double quotes, the `\t` of `"data\train"` would be a tab. In a class name, an escape is meant.
        let line = if !among_names && has_windows_path(&line) { line.replace('\\', "/") } else { line };
        let _ = writeln!(mended, "{line}");
    }
    mended
}

/// Whether a backslash in double quotes is anything but an escape that a YAML writer would put in a path.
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
struct Shaped<'a>(&'a Shape);

impl<'de> DeserializeSeed<'de> for Shaped<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        match self.0 {
            Shape::List(_) => deserializer.deserialize_seq(self),
            Shape::Map(_) => deserializer.deserialize_map(self),
            Shape::Tagged(_, shape) => Shaped(shape).deserialize(deserializer),
            Shape::Scalar(Value::Null) => String::deserialize(deserializer).map(Node::Null),
            Shape::Scalar(_) => String::deserialize(deserializer).map(Node::Text),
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
        for shape in if let Shape::List(shapes) = self.0 { &shapes[..] } else { &[] } {
            list.extend(items.next_element_seed(Shaped(shape))?);
        }
        Ok(Node::List(list))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut map = Vec::new();
        for (_, shape) in if let Shape::Map(shapes) = self.0 { &shapes[..] } else { &[] } {
            map.extend(entries.next_entry_seed(std::marker::PhantomData::<String>, Shaped(shape))?);
        }
        // Of a repeated key, the last wins.
        let mut seen = HashSet::new();
        map.reverse();
        map.retain(|(key, _)| seen.insert(key.clone()));
        map.reverse();
        Ok(Node::Map(map))
    }
}
