//! MessagePack read into a tree that borrows its text and bytes, within limits of size and depth.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// yolov5x6 with all its training state has about 100,000.
pub const MAX_VALUES: usize = 2_000_000;
pub const MAX_DEPTH: usize = 48;

pub enum Value<'a> {
    /// Nil, a boolean or a number.
    Plain(serde_json::Value),
    Text(&'a str),
    Bytes(&'a [u8]),
    Array(Vec<Value<'a>>),
    Map(Vec<(&'a str, Value<'a>)>),
}

impl<'a> Value<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let reader = Reader { depth: 0, values_left: &Cell::new(MAX_VALUES) };
        reader.deserialize(&mut rmp_serde::Deserializer::from_read_ref(bytes)).map_err(|cause| cause.to_string())
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Plain(serde_json::Value::Null))
    }

    /// An entry of a map, unless it is missing or nil.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(name, value)| *name == key && !value.is_nil()).map(|(_, value)| value)
    }

    pub fn require(&self, key: &str) -> Result<&Self, String> {
        self.get(key).ok_or_else(|| format!("`{key}` is missing"))
    }

    /// An entry of a map, as a type that holds no bytes.
    pub fn field<T: de::DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        serde_json::from_value(self.require(key)?.to_json()).map_err(|cause| format!("`{key}` is wrong: {cause}"))
    }

    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Plain(value) => value.clone(),
            Self::Text(text) => (*text).into(),
            Self::Bytes(_) => serde_json::Value::Null,
            Self::Array(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(entries) => entries.iter().map(|(key, value)| (*key, value.to_json())).collect(),
        }
    }
}

/// Never reserves room by a stated length: a container grows only as its items are really read.
#[derive(Clone, Copy)]
struct Reader<'b> {
    depth: usize,
    values_left: &'b Cell<usize>,
}

impl<'a> DeserializeSeed<'a> for Reader<'_> {
    type Value = Value<'a>;

    fn deserialize<D: de::Deserializer<'a>>(self, deserializer: D) -> Result<Value<'a>, D::Error> {
        if self.depth == MAX_DEPTH || self.values_left.get() == 0 {
            return Err(de::Error::custom(format!(
                "it is over the limit of {MAX_VALUES} values or {MAX_DEPTH} levels"
            )));
        }
        self.values_left.set(self.values_left.get() - 1);
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'a> Visitor<'a> for Reader<'_> {
    type Value = Value<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("plain MessagePack")
    }

    fn visit_unit<E>(self) -> Result<Value<'a>, E> {
        Ok(Value::Plain(serde_json::Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value<'a>, E> {
        Ok(Value::Plain(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value<'a>, E> {
        Ok(Value::Plain(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value<'a>, E> {
        Ok(Value::Plain(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value<'a>, E> {
        Ok(Value::Plain(value.into()))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Value<'a>, E> {
        Ok(Value::Text(text))
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Value<'a>, E> {
        Ok(Value::Bytes(bytes))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut access: A) -> Result<Value<'a>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self)? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut access: A) -> Result<Value<'a>, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = access.next_entry_seed(self, self)? {
            let Value::Text(key) = key else { return Err(de::Error::custom("a key is not text")) };
            entries.push((key, value));
        }
        entries.shrink_to_fit();
        Ok(Value::Map(entries))
    }
}
