//! Pascal VOC XML: one file per image, with boxes in pixels.

use encoding_rs::{Encoding, UTF_8};
use quick_xml::Reader;
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::Event;

use super::{Class, Gatherer, MAX_BOXES, Rows, are_fractions, bounds, number};
use crate::data::problems::{Kind, excerpt};
use crate::geometry::Size;

const MAX_DEPTH: usize = 32;
const CORNERS: [&str; 4] = ["xmin", "ymin", "xmax", "ymax"];

#[derive(Default)]
struct Object {
    line: u32,
    name: String,
    corners: [Option<f64>; 4],
}

#[derive(Default)]
struct Annotation {
    size: [Option<f64>; 2],
    objects: Vec<Object>,
}

/// The encoding that the file declares. UTF-8 and UTF-16 are left out: editors keep those words whatever they save.
pub fn declared_encoding(bytes: &[u8]) -> Option<&'static Encoding> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]);
    let Ok(Event::Decl(declaration)) = Reader::from_str(start.trim_start()).read_event() else { return None };
    let encoding = Encoding::for_label(declaration.encoding()?.ok()?.as_bytes())?;
    (encoding.output_encoding() != UTF_8).then_some(encoding)
}

/// `size` is the upright image's.
pub fn parse(text: &str, size: Size) -> Rows {
    let annotation = match read(text) {
        Ok(annotation) => annotation,
        Err(refusal) => return refusal,
    };
    let mut gatherer = Gatherer::default();
    // Some tools write the corners in the order in which they were dragged.
    let corners_of =
        |Object { corners: [x1, y1, x2, y2], .. }: &Object| Some(bounds(&[[(*x1)?, (*y1)?], [(*x2)?, (*y2)?]]));
    let fractions = are_fractions(annotation.objects.iter().filter_map(corners_of));
    let frame = gatherer.frame(annotation.size, size, "the image", fractions);
    for object in annotation.objects {
        let (corners, Object { line, name, .. }) = (corners_of(&object), object);
        match corners {
            _ if name.is_empty() => gatherer.note(Kind::BadRow, Some(line), "an <object> has no <name>".into()),
            Some(corners @ [x1, y1, x2, y2]) => {
                let class = Class::Name(name.as_str().into());
                let object = super::Object { class, line: Some(line), corners, polygon: Vec::new() };
                gatherer.add_object(object, frame, || format!("{} at {x1}, {y1}, {x2}, {y2}", excerpt(&name)));
            }
            _ => {
                let detail = format!("`{}` needs a <bndbox> with numbers for {}", excerpt(&name), CORNERS.join(", "));
                gatherer.note(Kind::BadRow, Some(line), detail);
            }
        }
    }
    gatherer.found
}

fn read(text: &str) -> Result<Annotation, Rows> {
    // File names such as `R&D.jpg` are often written unescaped.
    let mut reader = Reader::from_str(text);
    reader.config_mut().allow_dangling_amp = true;
    let mut annotation = Annotation::default();
    let (mut open, mut content) = (Vec::<String>::new(), String::new());
    let (mut line, mut counted, mut has_root) = (1, 0, false);
    loop {
        let event = reader.read_event();
        let position = (reader.buffer_position() as usize).clamp(counted, text.len());
        line += text.as_bytes()[counted..position].iter().filter(|byte| **byte == b'\n').count() as u32;
        counted = position;
        let refuse = |detail: String| Err(Rows::refused(Some(line), detail));
        match event {
            Err(error) => return refuse(format!("not well-formed XML: {}", excerpt(&error.to_string()))),
            Ok(Event::Start(tag)) => {
                open.push(tag.local_name().as_ref().to_ascii_lowercase());
                content.clear();
                match &open[..] {
                    [root] if root != "annotation" => {
                        return refuse(format!(
                            "starts with <{}>, but Pascal VOC starts with <annotation>",
                            excerpt(root)
                        ));
                    }
                    [_] => has_root = true,
                    [_, tag] if tag == "object" && annotation.objects.len() >= MAX_BOXES => {
                        return Err(Rows::too_many());
                    }
                    [_, tag] if tag == "object" => annotation.objects.push(Object { line, ..Object::default() }),
                    _ if open.len() > MAX_DEPTH => {
                        return refuse(format!("nested past the limit of {MAX_DEPTH} levels"));
                    }
                    _ => {}
                }
            }
            Ok(Event::Empty(tag)) => has_root |= tag.local_name().as_ref() == "annotation",
            Ok(Event::End(_)) => {
                annotation.take(&open, content.trim());
                content.clear();
                open.pop();
            }
            Ok(Event::Text(piece)) => content += &piece,
            Ok(Event::CData(piece)) => content += &piece.into_inner(),
            Ok(Event::GeneralRef(entity)) => match (entity.resolve_char_ref(), resolve_xml_entity(&entity)) {
                (Ok(Some(character)), _) => content.push(character),
                (_, Some(predefined)) => content += predefined,
                _ => return refuse(format!("uses the entity &{};, and entities are never expanded", excerpt(&entity))),
            },
            Ok(Event::Eof) if !open.is_empty() => return refuse("ends before </annotation>, so it is cut off".into()),
            Ok(Event::Eof) if !has_root && !text.trim().is_empty() => return refuse("has no <annotation>".into()),
            Ok(Event::Eof) => return Ok(annotation),
            Ok(_) => {}
        }
    }
}

impl Annotation {
    /// Keeps the content of the element at `path`, if it matters. The boxes of an object's `<part>`s do not.
    fn take(&mut self, path: &[String], content: &str) {
        let path: Vec<&str> = path.iter().skip(1).map(String::as_str).collect();
        match (&path[..], self.objects.last_mut()) {
            (["size", "width"], _) => self.size[0] = number(content),
            (["size", "height"], _) => self.size[1] = number(content),
            (["object", "name"], Some(object)) => object.name = content.to_owned(),
            (["object", "bndbox", tag], Some(object)) => {
                if let Some(corner) = CORNERS.iter().position(|corner| corner == tag) {
                    object.corners[corner] = number(content);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::labels::Row;

    const SIZE: Size = Size::new(200, 100);

    fn file(width: usize, height: usize) -> String {
        format!(
            "<?xml version='1.0'?>\n<annotation><filename>R&D.jpg</filename>
            <size><width>{width}</width><height>{height}</height></size>
            <object><name> salt &amp; p&#101;pper </name>
              <bndbox><ymin>25</ymin><xmin>50.0</xmin><xmax>100</xmax><ymax>50</ymax></bndbox>
              <part><name>lid</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>
            </object></annotation>"
        )
    }

    #[test]
    fn objects_are_read_and_their_parts_are_not() {
        let row = Row {
            class: Class::Name("salt & pepper".into()),
            line: Some(4),
            corners: [0.25, 0.25, 0.5, 0.5],
            polygon: Box::default(),
        };
        for text in [file(200, 100), file(0, 0)] {
            assert_eq!(parse(&text, SIZE), Rows { rows: vec![row.clone()], notes: Vec::new() });
        }
    }

    #[test]
    fn boxes_follow_an_image_that_was_resized_after_labelling() {
        let found = parse(&file(400, 200), SIZE);
        assert_eq!((found.rows[0].corners, found.notes[0].kind), ([0.125, 0.125, 0.25, 0.25], Kind::SizeMismatch));
    }

    #[test]
    fn broken_or_hostile_files_are_refused() {
        let entity = "<!DOCTYPE a [<!ENTITY b 'bb'>]><annotation><object><name>&b;</name></object></annotation>";
        let deep = format!("<annotation>{}", "<a>".repeat(100));
        let whole = file(200, 100);
        for (text, cause) in [
            (entity, "never expanded"),
            (&deep, "limit"),
            (&whole[..whole.len() - 13], "cut off"),
            ("<svg></svg>", "<svg>"),
        ] {
            let found = parse(text, SIZE);
            assert!(found.notes[0].kind == Kind::BadLabelFile && found.notes[0].detail.contains(cause), "{found:?}");
        }
    }
}
