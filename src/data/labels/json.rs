//! What the JSON formats share: a limit on nesting, Python's `NaN`, and numbers written in any way.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, de};

use super::number;
use crate::data::ImageId;
use crate::data::problems::excerpt;

const MAX_DEPTH: usize = 64;

/// A fault is its line and what to tell the user. `needs` says what the format must hold.
pub fn parse<T: de::DeserializeOwned>(text: &str, needs: &str) -> Result<T, (u32, String)> {
    let too_deep = || (1, format!("nested past the limit of {MAX_DEPTH} levels; check that it is the right file"));
    serde_json::from_str(&standard(text).ok_or_else(too_deep)?).map_err(|error| {
        let cure = match error.classify() {
            serde_json::error::Category::Data => needs,
            serde_json::error::Category::Eof => "the file is cut off, so export or copy it again",
            _ => "it is not valid JSON there, so mend it or export it again",
        };
        (error.line() as u32, format!("{error}; {cure}"))
    })
}

/// The text with `null` for the `NaN` and `Infinity` that Python writes. `None` if it is nested too deeply.
fn standard(text: &str) -> Option<Cow<'_, str>> {
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    let (mut mended, mut copied) = (String::new(), 0);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'[' | b'{' if depth == MAX_DEPTH => return None,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'N' | b'I' if at >= copied => {
                if let Some(word) = ["NaN", "Infinity"].iter().find(|word| text[at..].starts_with(**word)) {
                    mended.extend([text[copied..at].trim_end_matches('-'), "null"]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    Some(if copied == 0 { text.into() } else { (mended + &text[copied..]).into() })
}

/// Exporters write numbers as integers, floats, strings and booleans alike.
pub enum Scalar {
    Whole(i64),
    Real(f64),
    Text(String),
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl de::Visitor<'_> for Visitor {
            type Value = Scalar;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a number or a string")
            }

            fn visit_bool<E>(self, value: bool) -> Result<Scalar, E> {
                Ok(Scalar::Whole(value.into()))
            }

            fn visit_i64<E>(self, value: i64) -> Result<Scalar, E> {
                Ok(Scalar::Whole(value))
            }

            fn visit_u64<E>(self, value: u64) -> Result<Scalar, E> {
                Ok(value.try_into().map_or_else(|_| Scalar::Text(value.to_string()), Scalar::Whole))
            }

            fn visit_f64<E>(self, value: f64) -> Result<Scalar, E> {
                Ok(if value as i64 as f64 == value { Scalar::Whole(value as i64) } else { Scalar::Real(value) })
            }

            fn visit_str<E>(self, value: &str) -> Result<Scalar, E> {
                Ok(Scalar::Text(value.to_owned()))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

#[derive(Clone, Copy)]
pub struct Number(pub f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Scalar::deserialize(deserializer)? {
            Scalar::Whole(value) => Ok(Self(value as f64)),
            Scalar::Real(value) => Ok(Self(value)),
            Scalar::Text(text) => number(&text)
                .map(Self)
                .ok_or_else(|| de::Error::custom(format!("`{}` is not a number", excerpt(&text)))),
        }
    }
}

pub fn image_id<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<ImageId, D::Error> {
    Ok(match Scalar::deserialize(deserializer)? {
        Scalar::Whole(id) => ImageId::Number(id),
        Scalar::Real(id) => ImageId::Text(id.to_string()),
        Scalar::Text(id) => ImageId::Text(id),
    })
}

pub fn name<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    image_id(deserializer).map(|name| name.to_string().trim().to_owned())
}

pub fn whole<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    match image_id(deserializer)? {
        ImageId::Number(id) => Ok(id),
        ImageId::Text(text) => text
            .trim()
            .parse()
            .map_err(|_| de::Error::custom(format!("the id `{}` is not a whole number", excerpt(&text)))),
    }
}
