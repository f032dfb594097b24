//! YOLO text: rows of `class cx cy w h`, or of `class x1 y1 x2 y2 x3 y3 ...` for polygons.

use super::{Class, Gatherer, MAX_BOXES, Row, Rows, number};
use crate::data::problems::{Kind, excerpt};
use crate::geometry::{Normalised, Rect};

/// No normalised coordinate is this large, however sloppy the box.
const PIXELS_FROM: f64 = 2.0;
const MAX_ROW_BYTES: usize = 1 << 20;

/// `keypoints` is how many numbers follow the box in a pose dataset's rows.
pub fn parse(text: &str, keypoints: Option<usize>) -> Rows {
    let mut gatherer = Gatherer::default();
    let content = text.lines().map(|row| row.split('#').next().unwrap_or(row));
    let mut rows = content.zip(1..).filter(|(row, _)| !row.chars().all(|c| c == ',' || is_separator(c))).peekable();
    let mut started = false;
    for count in 0.. {
        let Some((row, line)) = rows.next() else { break };
        if count >= MAX_BOXES {
            return Rows::too_many();
        }
        if row.len() > MAX_ROW_BYTES {
            return Rows::refused(Some(line), "this row is longer than the limit of 1 MiB");
        }
        let fields = fields(row);
        if !started && rows.peek().is_some() && fields.iter().all(|field| number(field).is_none()) {
            gatherer.note(Kind::HeaderRow, Some(line), excerpt(row));
            continue;
        }
        started = true;
        if let Err(cause) = read_row(row, &fields, Some(line), keypoints, &mut gatherer) {
            gatherer.note(Kind::BadRow, Some(line), format!("`{}`: {cause}", excerpt(row)));
        }
    }
    gatherer.found
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || matches!(c, ';' | '|' | '"' | '\'' | '\u{200b}')
}

/// A comma inside a field is a decimal comma, unless the field has a point or is the whole row.
fn fields(row: &str) -> Vec<&str> {
    let chunks: Vec<_> =
        row.split(is_separator).map(|chunk| chunk.trim_matches(',')).filter(|chunk| !chunk.is_empty()).collect();
    let commas_separate = |chunk: &str| chunks.len() == 1 || chunk.contains('.') || chunk.matches(',').count() > 1;
    let mut fields = Vec::with_capacity(chunks.len());
    for &chunk in &chunks {
        if chunk.contains(',') && commas_separate(chunk) {
            fields.extend(chunk.split(','));
        } else {
            fields.push(chunk);
        }
    }
    fields
}

fn read_row(
    row: &str,
    fields: &[&str],
    line: Option<u32>,
    keypoints: Option<usize>,
    gatherer: &mut Gatherer,
) -> Result<(), String> {
    if fields.len() > 6 && !row.contains('.') && !row.trim().contains(is_separator) {
        return Err("commas are both separators and decimal marks here; write `0 0.5 0.5 0.2 0.2`".into());
    }
    let Some((first, rest)) = fields.split_first().filter(|(_, rest)| rest.len() >= 4) else {
        return Err(format!("{} columns, but a row is `class cx cy w h`", fields.len()));
    };
    let class = match number(first) {
        Some(id) if id >= 0.0 && id.fract() == 0.0 => Class::Index(id as u32),
        Some(_) => return Err(format!("the class is {}, but must be a whole number from 0", excerpt(first))),
        None => Class::Name((*first).into()),
    };
    let values = rest.iter().map(|field| number(field).ok_or_else(|| format!("`{}` is not a number", excerpt(field))));
    let mut values = values.collect::<Result<Vec<_>, _>>()?;
    match keypoints {
        Some(count) if values.len() == 4 + count => {
            values.truncate(4);
            gatherer.note(Kind::Keypoints, line, String::new());
        }
        Some(count) if values.len() > 4 => {
            return Err(format!("{} numbers follow the box, but `kpt_shape` makes that {count}", values.len() - 4));
        }
        None if has_visibilities(&values[4..]) => {
            return Err("keypoints seem to follow the box; say so with `kpt_shape: [COUNT, 3]` in data.yaml".into());
        }
        Some(_) | None => {}
    }
    if values.len() == 5 {
        values.pop();
        gatherer.note(Kind::ConfidenceColumn, line, excerpt(row));
    }
    if values.len() % 2 == 1 {
        return Err(format!(
            "{} coordinates, but a box has 4 and a polygon has pairs; keypoints need `kpt_shape` in data.yaml",
            values.len()
        ));
    }
    if values.iter().any(|value| *value > PIXELS_FROM) {
        gatherer.note(Kind::PixelCoordinates, line, excerpt(row));
        return Ok(());
    }
    let points: Vec<[f32; 2]> = values.chunks_exact(2).map(|point| [point[0] as f32, point[1] as f32]).collect();
    let (rect, polygon): (Option<Rect<Normalised>>, _) = match points[..] {
        [[x, y], [width, height]] => (Some(Rect::from_xywh([x, y, width, height])), Box::default()),
        _ => (Rect::around(points.iter().copied()), points.into()),
    };
    gatherer.add(Row { class, line, corners: rect.map_or([0.0; 4], Rect::corners), polygon }, || excerpt(row));
    Ok(())
}

/// Whether these are triples that end in COCO's 0, 1 or 2. No polygon has a 2.
fn has_visibilities(values: &[f64]) -> bool {
    let (triples, rest) = values.as_chunks::<3>();
    let flags = || triples.iter().map(|triple| triple[2]);
    rest.is_empty() && flags().all(|flag| [0.0, 1.0, 2.0].contains(&flag)) && flags().any(|flag| flag == 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Rows {
        super::parse(text, None)
    }

    #[test]
    fn declared_keypoints_are_dropped_and_their_box_is_kept() {
        for (tail, count) in [("0.1 0.1 0.9 0.9", 4), ("0.1 0.1 2", 3), ("0.1 0.1 2 0 0 0", 6)] {
            let found = super::parse(&format!("0 0.5 0.5 0.5 0.25 {tail}"), Some(count));
            assert_eq!(
                (found.rows[0].corners, notes(&found)),
                ([0.25, 0.375, 0.75, 0.625], vec![(Kind::Keypoints, 1)])
            );
        }
        let short = super::parse("0 0.5 0.5 0.5 0.25 0.1 0.1", Some(4));
        assert!(short.rows.is_empty() && short.notes[0].detail.contains("`kpt_shape` makes that 4"), "{short:?}");
    }

    fn notes(rows: &Rows) -> Vec<(Kind, u32)> {
        rows.notes.iter().map(|note| (note.kind, note.line.unwrap_or(0))).collect()
    }

    #[test]
    fn separators_and_notations_give_the_same_box() {
        for text in [
            "1 0.5 0.5 0.25 0.5",
            "1,0.5,0.5,0.25,0.5",
            "1, 0.5, 0.5, 0.25, 0.5,",
            "1 0,5 0,5 0,25 0,5",
            "1;0,5;0,5;0,25;0,5\n;;;;",
            "1, 0,5, 0,5, 0,25, 0,5",
            "1,\"0,5\",\"0,5\",\"0,25\",\"0,5\"",
            "\n\n  1\t.5\u{a0}+0.50 2.5E-1 50%  # 🐈\n\n",
            "1.000e+00 ０．５ 0.5 0.25 0.5",
        ] {
            let found = parse(text);
            assert_eq!(found.notes, [], "{text}");
            assert_eq!(found.rows.len(), 1, "{text}");
            assert_eq!((&found.rows[0].class, found.rows[0].corners), (&Class::Index(1), [0.375, 0.25, 0.625, 0.75]));
        }
    }

    #[test]
    fn faulty_boxes_are_clipped_or_dropped_and_the_rest_stay() {
        let found =
            parse("0 0.78 0.5 0.41 1.0025\n0 0.5 0.5 0 0.2\n1 .5 .5 .2 .2\n1 0.5 0.5 0.2 0.2\n0 1.5 0.5 0.2 0.2");
        assert_eq!(
            notes(&found),
            [(Kind::ClippedBox, 1), (Kind::EmptyBox, 2), (Kind::RepeatedBox, 4), (Kind::OutsideBox, 5)]
        );
        assert_eq!(found.rows.len(), 2);
        assert_eq!([found.rows[0].corners[1], found.rows[0].corners[3]], [0.0, 1.0]);
    }

    #[test]
    fn each_row_is_read_by_its_own_length() {
        let found = parse("class x y w h\n0 0.5 0.5 0.5 0.5 0.93\n1 0.1 0.2 0.6 0.3 0.4 0.9");
        assert_eq!(notes(&found), [(Kind::HeaderRow, 1), (Kind::ConfidenceColumn, 2)]);
        assert_eq!((found.rows[0].corners, found.rows[0].polygon.len()), ([0.25, 0.25, 0.75, 0.75], 0));
        assert_eq!((found.rows[1].corners, found.rows[1].polygon.len()), ([0.1, 0.2, 0.6, 0.9], 3));
    }

    #[test]
    fn a_row_that_cannot_be_read_names_its_cause() {
        for (row, cause) in [
            ("0,0,5,0,5,0,2,0,2", "decimal marks"),
            ("0.5 0.5 0.5 0.2 0.2", "whole number"),
            ("-1 0.5 0.5 0.2 0.2", "whole number"),
            ("0 0.5 0.5 0.2", "4 columns"),
            ("0 0.5 nan 0.2 0.2", "`nan` is not a number"),
            ("0,0.5,,0.5,0.2,0.2", "is not a number"),
            ("0 0.1 0.1 0.2 0.2 0.3 0.1 0.5", "pairs"),
            ("0 0.5 0.5 0.2 0.2 0.4 0.4 2 0.6 0.6 1", "kpt_shape"),
            ("not labels", "2 columns"),
        ] {
            let found = parse(row);
            assert_eq!(notes(&found), [(Kind::BadRow, 1)], "{row}");
            assert!(found.notes[0].detail.contains(cause), "{row}: {}", found.notes[0].detail);
        }
    }

    #[test]
    fn too_many_rows_are_refused() {
        assert_eq!(notes(&parse(&"0\n".repeat(MAX_BOXES + 1))), [(Kind::BadLabelFile, 0)]);
    }
}
