//! LabelMe JSON, which X-AnyLabeling writes too: one file per image, with shapes in pixels.

use std::collections::HashMap;

use serde::Deserialize;

use super::json::{self, Number, Scalar};
use super::{Class, Gatherer, MAX_BOXES, Object, Rows, are_fractions, bounds};
use crate::data::problems::{Kind, excerpt};
use crate::geometry::Size;

/// The largest file, in bytes. It may hold a copy of its image.
pub const FILE_LIMIT: u64 = 256 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    shapes: Vec<Shape>,
    image_width: Option<Number>,
    image_height: Option<Number>,
}

#[derive(Deserialize)]
struct Shape {
    #[serde(deserialize_with = "json::name")]
    label: String,
    points: Vec<[Number; 2]>,
    shape_type: Option<String>,
    group_id: Option<Scalar>,
}

/// `size` is the upright image's.
pub fn parse(text: &str, size: Size) -> Rows {
    let mut gatherer = Gatherer::default();
    // Cameras and other tools leave JSON beside images too.
    if !text.contains("\"shapes\"") {
        gatherer.note(Kind::ForeignLabelFile, None, "it has no `shapes`".into());
        return gatherer.found;
    }
    let file: File = match json::parse(text, "LabelMe needs `shapes`, each with a `label` and `points`") {
        Ok(file) => file,
        Err((line, fault)) => return Rows::refused(Some(line), fault),
    };
    if file.shapes.len() > MAX_BOXES {
        return Rows::too_many();
    }
    let (mut objects, mut groups) = (Vec::<(&str, Object)>::new(), HashMap::new());
    for Shape { label, points, shape_type, group_id } in &file.shapes {
        let points: Vec<_> = points.iter().map(|point| point.map(|value| value.0)).collect();
        let kind = shape_type.as_deref().unwrap_or("polygon").trim().to_lowercase();
        let (corners, polygon) = match (kind.as_str(), &points[..]) {
            _ if label.is_empty() => {
                gatherer.note(Kind::BadRow, None, "a shape has no `label`".into());
                continue;
            }
            ("rectangle" | "mask", [_, _, ..]) => (bounds(&points), Vec::new()),
            ("polygon" | "rotation" | "oriented_rectangle" | "quadrilateral", _) => (bounds(&points), points),
            ("circle", &[[x, y], [edge_x, edge_y]]) => {
                let radius = (edge_x - x).hypot(edge_y - y);
                ([x - radius, y - radius, x + radius, y + radius], Vec::new())
            }
            ("point" | "points" | "line" | "linestrip", _) => {
                gatherer.note(Kind::Keypoints, None, format!("`{}` is a {kind}", excerpt(label)));
                continue;
            }
            _ => {
                let detail = format!("`{}` is a {} of {} points", excerpt(label), excerpt(&kind), points.len());
                gatherer.note(Kind::BadRow, None, detail + "; draw rectangles, polygons or circles");
                continue;
            }
        };
        // Polygons of one label and group are the pieces of one object.
        let group = if let Some(Scalar::Whole(id)) = group_id { Some((label, *id)) } else { None };
        let first = group.filter(|_| kind == "polygon" && polygon.len() > 2);
        let first = first.map(|group| *groups.entry(group).or_insert(objects.len()));
        match first.and_then(|first| objects.get_mut(first)) {
            Some((_, whole)) => {
                whole.corners = bounds([whole.corners, corners].as_flattened().as_chunks().0);
                whole.polygon.extend(polygon);
            }
            None => objects
                .push((label, Object { class: Class::Name(label.as_str().into()), line: None, corners, polygon })),
        }
    }
    let stated = [file.image_width, file.image_height].map(|side| side.map(|side| side.0));
    let frame =
        gatherer.frame(stated, size, "the image", are_fractions(objects.iter().map(|(_, shape)| shape.corners)));
    for (label, object) in objects {
        let corners = object.corners;
        gatherer.add_object(object, frame, || format!("{} at {corners:?}", excerpt(label)));
    }
    gatherer.found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(shapes: serde_json::Value) -> Rows {
        parse(&json!({"imageWidth": 200, "imageHeight": 100, "shapes": shapes}).to_string(), Size::new(200, 100))
    }

    #[test]
    fn every_shape_with_an_area_gives_its_box() {
        let piece = |points| json!({"label": "cat", "points": points, "group_id": 1});
        for shapes in [
            json!([{"label": "cat", "shape_type": "rectangle", "points": [[100, 75], [50, 25]]}]),
            json!([{"label": "cat", "shape_type": "rectangle", "points": [[50, 25], [100, 25], [100, 75], [50, 75]]}]),
            json!([{"label": " cat", "points": [[50, 25], [100, 40], [60.5, 75]], "group_id": null}]),
            json!([{"label": "cat", "shape_type": "circle", "points": [[75, 50], [90, 70]]}]),
            json!([piece([[50, 25], [60, 25], [50, 30]]), piece([[100, 75], [90, 75], [100, 70]])]),
        ] {
            let found = read(shapes.clone());
            let boxes: Vec<_> = found.rows.iter().map(|row| (row.class.clone(), row.corners)).collect();
            assert_eq!(boxes, [(Class::Name("cat".into()), [0.25, 0.25, 0.5, 0.75])], "{shapes}");
            assert_eq!(found.notes, []);
        }
    }

    #[test]
    fn what_is_no_box_is_reported() {
        for (found, kind) in [
            (read(json!([{"label": "nose", "shape_type": "point", "points": [[5, 5]]}])), Kind::Keypoints),
            (read(json!([{"label": "a", "shape_type": "cuboid", "points": []}])), Kind::BadRow),
            (parse("{\"shapes\": [", Size::square(10)), Kind::BadLabelFile),
            (parse("{\"camera\": 1}", Size::square(10)), Kind::ForeignLabelFile),
        ] {
            assert_eq!((found.rows.len(), found.notes[0].kind), (0, kind));
        }
    }
}
