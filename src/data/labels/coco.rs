//! COCO JSON: one file with the images, categories and boxes of a split.

use std::collections::HashSet;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::json::{self, Number, Scalar, image_id, name, whole};
use super::{Class, Gatherer, MAX_BOXES, Object, Rows, are_fractions, bounds, is_fraction};
use crate::data::ImageId;
use crate::data::problems::{Kind, excerpt};
use crate::error::{Error, Result};
use crate::files::text::{decode_text, read_bytes, read_text};
use crate::geometry::Size;

/// The largest annotation file, in bytes. COCO's own is 450 MiB.
pub const FILE_LIMIT: u64 = 2 << 30;
const NEEDS: &str =
    "COCO needs `images` (id, file_name), `annotations` (image_id, category_id, bbox) and `categories` (id, name)";

/// Whether a JSON file is meant as COCO annotations, sound or not.
pub fn is_meant(path: &Path) -> bool {
    let text = decode_text(&read_bytes(path, FILE_LIMIT).unwrap_or_default(), None).0;
    text.contains("\"file_name\"") && text.contains("\"images\"") && !text.contains("\"caption\"")
}

#[derive(Deserialize)]
pub struct File {
    pub images: Vec<Image>,
    #[serde(default)]
    pub annotations: Vec<Annotation>,
    pub categories: Vec<Category>,
    /// Its boxes are fractions of their images.
    #[serde(skip)]
    fractions: bool,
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
    /// Its box is the one around its polygons.
    #[serde(skip)]
    outlined: bool,
}

/// The segmentations of a file, which are most of its bytes and are read only if an annotation has no box.
#[derive(Deserialize)]
struct Outlines {
    annotations: Vec<Outlined>,
}

#[derive(Deserialize)]
struct Outlined {
    segmentation: Option<Outline>,
}

/// The corners around a list of polygons, or around one.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct Outline(Option<[f64; 4]>);

impl From<Value> for Outline {
    fn from(value: Value) -> Self {
        let parts = value.as_array().into_iter().flatten();
        let numbers = parts.flat_map(|part| part.as_array().map_or(std::slice::from_ref(part), Vec::as_slice));
        let numbers = numbers.map(Value::as_f64).collect::<Option<Vec<_>>>();
        Self(numbers.filter(|all| all.len() >= 6 && all.len() % 2 == 0).map(|all| bounds(all.as_chunks().0)))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Category {
    #[serde(deserialize_with = "whole")]
    pub id: i64,
    #[serde(deserialize_with = "name")]
    pub name: String,
    #[serde(default)]
    supercategory: Value,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path, FILE_LIMIT)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let shown = path.display();
        if text.trim_start().starts_with('[') {
            let cure = "a COCO annotation file is an object with `images`, `annotations` and `categories`";
            return Err(Error::input(format!("{shown}:1: this is a list, perhaps of predictions; {cure}")));
        }
        let wrong = |(line, fault)| Error::input(format!("{shown}:{line}: {fault}"));
        let mut file: Self = json::parse(text, NEEDS).map_err(wrong)?;
        if file.annotations.iter().any(Annotation::lacks_box) {
            let outlines: Outlines = json::parse(text, NEEDS).map_err(wrong)?;
            for (annotation, Outlined { segmentation }) in file.annotations.iter_mut().zip(outlines.annotations) {
                if let (true, Some(Outline(Some([x1, y1, x2, y2])))) = (annotation.lacks_box(), segmentation) {
                    annotation.bbox = Some([x1, y1, x2 - x1, y2 - y1].map(Number).into());
                    annotation.outlined = true;
                }
            }
        }
        file.fractions = are_fractions(file.annotations.iter().filter_map(Annotation::corners));
        file.drop_groups();
        Ok(file)
    }

    /// Roboflow lists the group of its classes as a category: it has no parent and no boxes, and is the others' parent.
    fn drop_groups(&mut self) {
        let used: HashSet<_> = self.annotations.iter().map(|annotation| annotation.category_id).collect();
        let parents = self.categories.iter().filter_map(|category| category.supercategory.as_str());
        let parents: HashSet<_> =
            parents.filter(|parent| *parent != "none").map(|name| name.trim().to_owned()).collect();
        self.categories.retain(|Category { id, name, supercategory }| {
            *supercategory != "none" || used.contains(id) || !parents.contains(name)
        });
    }

    /// An annotation's left, top, width and height, and its area, in pixels. `size` is its upright image's.
    pub fn in_pixels(&self, annotation: &Annotation, size: Size) -> Option<([f64; 4], f64)> {
        let [x, y, width, height] = annotation.bbox()?;
        let scaled = self.fractions && is_fraction(annotation.corners()?);
        let [across, down] = if scaled { [size.width as f64, size.height as f64] } else { [1.0; 2] };
        let bbox = [x * across, y * down, width * across, height * down];
        Some((bbox, annotation.area.filter(|_| !scaled).map_or(bbox[2] * bbox[3], |area| area.0)))
    }

    /// The rows of one of its images, whose upright size is `size`. `category` gives the split's index of a category id.
    pub fn rows(
        &self,
        image: &Image,
        annotations: &[&Annotation],
        size: Size,
        category: impl Fn(i64) -> Option<u32>,
    ) -> Rows {
        let name = excerpt(&image.file_name);
        if annotations.len() > MAX_BOXES {
            return Rows::too_many_in(&name);
        }
        let mut gatherer = Gatherer::default();
        let stated = [image.width, image.height].map(|side| side.map(|side| side.0));
        let frame = gatherer.frame(stated, size, &name, self.fractions);
        for annotation in annotations {
            let id = annotation.category_id;
            match (annotation.bbox().zip(annotation.corners()), category(id)) {
                _ if annotation.is_crowd() => gatherer.note(Kind::CrowdRegion, None, name.clone()),
                (None, _) => {
                    let detail = format!("{name}: an annotation has no `bbox` of four numbers, and no polygon");
                    gatherer.note(Kind::BadRow, None, detail)
                }
                (_, None) => {
                    gatherer.note(Kind::BadRow, None, format!("{name}: category_id {id} is not in `categories`"))
                }
                (Some((bbox, corners)), Some(index)) => {
                    if annotation.outlined {
                        gatherer.note(Kind::Polygon, None, name.clone());
                    }
                    let object = Object { class: Class::Category(index), line: None, corners, polygon: Vec::new() };
                    gatherer.add_object(object, frame, || format!("{name}: bbox {bbox:?}"));
                }
            }
        }
        gatherer.found
    }
}

impl Annotation {
    pub fn id(&self) -> i64 {
        if let Some(Scalar::Whole(id)) = self.id { id } else { -1 }
    }

    /// Left, top, width and height, as written.
    fn bbox(&self) -> Option<[f64; 4]> {
        <[Number; 4]>::try_from(self.bbox.as_deref()?).ok().map(|values| values.map(|value| value.0))
    }

    fn corners(&self) -> Option<[f64; 4]> {
        self.bbox().map(|[x, y, width, height]| [x, y, x + width, y + height])
    }

    fn lacks_box(&self) -> bool {
        self.bbox.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn is_crowd(&self) -> bool {
        self.iscrowd.is_some_and(|flag| flag.0 != 0.0)
    }
}
