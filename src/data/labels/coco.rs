//! COCO JSON: one file with the images, categories and boxes of a split.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, de};

use super::{Class, Gatherer, MAX_BOXES, Row, Rows, normalise, number};
use crate::data::ImageId;
use crate::data::problems::{Kind, excerpt};
use crate::error::{Error, Result};
use crate::geometry::Size;
use crate::types::text::read_text;

/// The largest annotation file, in bytes. COCO's own is 450 MiB.
const FILE_LIMIT: u64 = 2 << 30;
const MAX_DEPTH: usize = 64;

#[derive(Deserialize)]
pub struct File {
    pub images: Vec<Image>,
    #[serde(default)]
    pub annotations: Vec<Annotation>,
    pub categories: Vec<Category>,
}

#[derive(Deserialize)]
pub struct Image {
    #[serde(deserialize_with = "image_id")]
    pub id: ImageId,
    pub file_name: String,
    width: Option<Number>,
    height: Option<Number>,
}

#[derive(Deserialize)]
pub struct Annotation {
    id: Option<Scalar>,
    #[serde(deserialize_with = "image_id")]
    pub image_id: ImageId,
    #[serde(deserialize_with = "whole")]
    pub category_id: i64,
    bbox: Option<Vec<Number>>,
    area: Option<Number>,
    iscrowd: Option<Number>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Category {
    #[serde(deserialize_with = "whole")]
    pub id: i64,
    #[serde(deserialize_with = "name")]
    pub name: String,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path, FILE_LIMIT)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let shown = path.display();
        if is_too_deep(text) {
            return Err(Error::input(format!(
                "{shown}: nested past the limit of {MAX_DEPTH} levels; check that it is a COCO file"
            )));
        }
        if text.trim_start().starts_with('[') {
            let cure = "a COCO annotation file is an object with `images`, `annotations` and `categories`";
            return Err(Error::input(format!("{shown}:1: this is a list, perhaps of predictions; {cure}")));
        }
        serde_json::from_str(text).map_err(|error| {
            let cure = match error.classify() {
                serde_json::error::Category::Data => "COCO needs `images` (id, file_name), `annotations` (image_id, category_id, bbox) and `categories` (id, name)",
                serde_json::error::Category::Eof => "the file is cut off, so export or copy it again",
                _ => "it is not valid JSON there, so mend it or export it again",
            };
            Error::input(format!("{shown}:{}: {error}; {cure}", error.line()))
        })
    }
}

fn is_too_deep(text: &str) -> bool {
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    text.bytes().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'[' | b'{' if !quoted => depth += 1,
            b']' | b'}' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_DEPTH
    })
}

impl Annotation {
    pub fn id(&self) -> i64 {
        if let Some(Scalar::Whole(id)) = self.id { id } else { -1 }
    }

    /// Left, top, width and height in pixels.
    pub fn bbox(&self) -> Option<[f64; 4]> {
        <[Number; 4]>::try_from(self.bbox.as_deref()?).ok().map(|values| values.map(|value| value.0))
    }

    pub fn area(&self) -> Option<f64> {
        self.area.map(|area| area.0)
    }

    pub fn is_crowd(&self) -> bool {
        self.iscrowd.is_some_and(|flag| flag.0 != 0.0)
    }
}

impl Image {
    /// The rows of this image, whose upright size is `size`. `category` gives the split's index of a category id.
    pub fn rows(&self, annotations: &[&Annotation], size: Size, category: impl Fn(i64) -> Option<u32>) -> Rows {
        let name = excerpt(&self.file_name);
        if annotations.len() > MAX_BOXES {
            let mut refusal = Rows::too_many();
            refusal.notes[0].detail.insert_str(0, &format!("{name}: "));
            return refusal;
        }
        let mut gatherer = Gatherer::default();
        let frame = gatherer.frame([self.width, self.height].map(|side| side.map(|side| side.0)), size, &name);
        for annotation in annotations {
            let id = annotation.category_id;
            match (annotation.bbox(), category(id)) {
                _ if annotation.is_crowd() => gatherer.note(Kind::CrowdRegion, None, name.clone()),
                (None, _) => {
                    gatherer.note(Kind::BadRow, None, format!("{name}: an annotation has no `bbox` of four numbers"))
                }
                (_, None) => {
                    gatherer.note(Kind::BadRow, None, format!("{name}: category_id {id} is not in `categories`"))
                }
                (Some(bbox @ [x, y, width, height]), Some(index)) => {
                    let corners = normalise([x, y, x + width, y + height], frame);
                    let row = Row { class: Class::Category(index), line: None, corners, polygon: Box::default() };
                    gatherer.add(row, || format!("{name}: bbox {bbox:?}"));
                }
            }
        }
        gatherer.found
    }
}

/// Exporters write numbers as integers, floats, strings and booleans alike.
enum Scalar {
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
struct Number(f64);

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

fn image_id<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<ImageId, D::Error> {
    Ok(match Scalar::deserialize(deserializer)? {
        Scalar::Whole(id) => ImageId::Number(id),
        Scalar::Real(id) => ImageId::Text(id.to_string()),
        Scalar::Text(id) => ImageId::Text(id),
    })
}

fn name<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    image_id(deserializer).map(|name| name.to_string().trim().to_owned())
}

fn whole<'de, D: de::Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    match image_id(deserializer)? {
        ImageId::Number(id) => Ok(id),
        ImageId::Text(text) => text
            .trim()
            .parse()
            .map_err(|_| de::Error::custom(format!("the id `{}` is not a whole number", excerpt(&text)))),
    }
}
