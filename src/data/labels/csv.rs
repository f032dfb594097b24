//! CSV with a box on each row, in pixels: Roboflow's TensorFlow export, and its RetinaNet export, which has no header.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use csv::{ReaderBuilder, StringRecord, Trim};

use super::{Class, Gatherer, MAX_BOXES, Object, Rows, are_fractions, bounds, number};
use crate::data::config::portable;
use crate::data::is_image;
use crate::data::problems::{Kind, excerpt};
use crate::error::{Error, Result};
use crate::files::text::{decode_text, read_bytes, read_text};
use crate::geometry::Size;

/// Roboflow puts one among the images of each split.
pub const ROBOFLOW_NAME: &str = "_annotations.csv";
/// The largest file, in bytes.
const FILE_LIMIT: u64 = 1 << 30;
/// How far down the header may be, below a title or empty rows.
const HEADER_ROWS: usize = 20;
/// The headings of each column, as their lower-case letters and digits. The last two columns are optional.
const HEADINGS: [&[&str]; 8] = [
    &["filename", "file", "image", "imagename", "imagepath", "path"],
    &["class", "classname", "label"],
    &["xmin", "x1"],
    &["ymin", "y1"],
    &["xmax", "x2"],
    &["ymax", "y2"],
    &["width"],
    &["height"],
];
const NEEDED: usize = 6;
/// Where those columns are in a file without a header.
const RETINANET: Columns = [Some(0), Some(5), Some(1), Some(2), Some(3), Some(4), None, None];

type Columns = [Option<usize>; HEADINGS.len()];

/// Whether a file starts as a table of boxes does.
pub fn is_meant(path: &Path) -> bool {
    layout(&decode_text(&read_bytes(path, FILE_LIMIT).unwrap_or_default(), None).0).is_some()
}

pub struct File {
    pub images: Vec<Image>,
    fractions: bool,
}

pub struct Image {
    pub file_name: String,
    /// Of its first row.
    pub line: u32,
    stated: [Option<f64>; 2],
    objects: Vec<Object>,
    /// Rows that cannot be read.
    faults: Vec<(u32, String)>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path, FILE_LIMIT)?, path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let wrong = |line: u32, what: &str| Error::input(format!("{}:{line}: {what}", path.display()));
        let Some((delimiter, columns, skipped)) = layout(text) else {
            let cure = "its header must name filename, class, xmin, ymin, xmax and ymax, each once, or its first row be like `a.jpg,10,20,90,80,cat`";
            return Err(wrong(1, &format!("not a table of boxes; {cure}")));
        };
        let (mut images, mut by_name) = (Vec::new(), HashMap::<PathBuf, usize>::new());
        for (line, record) in records(text, delimiter).skip(skipped) {
            let cells = columns.map(|column| column.and_then(|column| record.get(column)).unwrap_or(""));
            // Joining files repeats their header.
            if record.iter().all(str::is_empty) || header(&record) == Some(columns) {
                continue;
            } else if cells[0].is_empty() {
                return Err(wrong(line, "this row has no file name; fill it in, or remove the row"));
            }
            let index = *by_name.entry(portable(cells[0].trim_start_matches("./"))).or_insert(images.len());
            if index == images.len() {
                let file_name = cells[0].to_owned();
                images.push(Image { file_name, line, stated: [None; 2], objects: Vec::new(), faults: Vec::new() });
            }
            let image = &mut images[index];
            if let Err(fault) = image.take(cells, line, delimiter) {
                image.faults.push((line, fault));
            }
        }
        let fractions = are_fractions(images.iter().flat_map(|image| &image.objects).map(|object| object.corners));
        Ok(Self { images, fractions })
    }

    /// The rows of one of its images, whose upright size is `size`.
    pub fn rows(&self, image: usize, size: Size) -> Rows {
        let Image { file_name, stated, objects, faults, .. } = &self.images[image];
        let name = excerpt(file_name);
        if objects.len() > MAX_BOXES {
            return Rows::too_many_in(&name);
        }
        let mut gatherer = Gatherer::default();
        let frame = gatherer.frame(*stated, size, &name, self.fractions);
        faults.iter().for_each(|(line, fault)| gatherer.note(Kind::BadRow, Some(*line), fault.clone()));
        for object in objects {
            gatherer.add_object(object.clone(), frame, || format!("{name} at {:?}", object.corners));
        }
        gatherer.found
    }
}

impl Image {
    fn take(&mut self, cells: [&str; HEADINGS.len()], line: u32, delimiter: u8) -> Result<(), String> {
        // A background has a row with no box.
        if cells[1..NEEDED].iter().all(|cell| cell.is_empty()) {
            return Ok(());
        } else if cells[1].is_empty() {
            return Err("the box has no class".into());
        }
        let read = |column: usize| {
            let (heading, cell) = (HEADINGS[column][0], cells[column]);
            // The mark that is no decimal mark in the file's locale may group thousands. A size has no decimals.
            let marks: &[char] = if column >= NEEDED {
                &[',', '.']
            } else if delimiter == b';' {
                &[]
            } else {
                &[',']
            };
            let grouped =
                cell.split_once(marks).is_some_and(|(first, rest)| first.len() == 1 && first != "0" && rest.len() == 3);
            match number(cell) {
                Some(_) if grouped => {
                    Err(format!("{heading} `{cell}` may be thousands or decimals; write it without grouping"))
                }
                Some(value) => Ok(value),
                None => Err(format!("{heading} `{}` is not a number", excerpt(cell))),
            }
        };
        let corners = bounds(&[[read(2)?, read(3)?], [read(4)?, read(5)?]]);
        let side = |column: usize| (!cells[column].is_empty()).then(|| read(column)).transpose();
        let stated = [side(6)?, side(7)?];
        if stated != [None; 2] {
            if self.stated != [None; 2] && self.stated != stated {
                return Err(
                    "an earlier row gives this image another width or height; they are the image's, not the box's"
                        .into(),
                );
            }
            self.stated = stated;
        }
        self.objects.push(Object {
            class: Class::Name(cells[1].into()),
            line: Some(line),
            corners,
            polygon: Vec::new(),
        });
        Ok(())
    }
}

/// Each record with its line. Reading text from memory, with any number of cells, cannot fail.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (u32, StringRecord)> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    builder.from_reader(text.as_bytes()).into_records().flatten().map(|record| {
        // A record's position is before the empty lines that lead to it.
        let (line, start) = record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
        let empty = text.as_bytes()[start..].iter().take_while(|byte| **byte == b'\n').count();
        ((line + empty) as u32, record)
    })
}

fn header(record: &StringRecord) -> Option<Columns> {
    if record.iter().any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()) && number(cell).is_some()) {
        return None;
    }
    let plain = |cell: &str| cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let cells: Vec<_> = record.iter().map(plain).collect();
    let columns = HEADINGS.map(|names| {
        let name = names.iter().find(|name| cells.iter().any(|cell| cell == *name))?;
        let first = cells.iter().position(|cell| cell == name);
        first.filter(|_| first == cells.iter().rposition(|cell| cell == name))
    });
    columns[..NEEDED].iter().all(Option::is_some).then_some(columns)
}

/// The delimiter, the columns, and how many records come before the boxes.
fn layout(text: &str) -> Option<(u8, Columns, usize)> {
    let delimiters = || b",;\t|".iter().copied();
    let headed = |delimiter| {
        let mut start = records(text, delimiter).take(HEADER_ROWS).enumerate();
        start.find_map(|(index, (_, record))| Some((delimiter, header(&record)?, index + 1)))
    };
    let bare = |delimiter| {
        // A title fills a cell or two. So does a background's row, but with an image's name.
        let is_row = |record: &StringRecord| {
            record.iter().filter(|cell| !cell.is_empty()).count() > 2
                || record.get(0).is_some_and(|cell| is_image(Path::new(cell)))
        };
        let (skipped, (_, first)) =
            records(text, delimiter).take(HEADER_ROWS).enumerate().find(|(_, (_, record))| is_row(record))?;
        let fits = first.len() >= NEEDED
            && first.iter().skip(NEEDED).all(str::is_empty)
            && (1..5).all(|at| first[at].is_empty() || number(&first[at]).is_some());
        fits.then_some((delimiter, RETINANET, skipped))
    };
    delimiters().find_map(headed).or_else(|| delimiters().find_map(bare))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "filename,width,height,class,xmin,ymin,xmax,ymax\n";

    fn rows(text: &str) -> Rows {
        let file = File::parse(text, Path::new("a.csv")).unwrap();
        assert_eq!(file.images[0].file_name, "a.jpg", "{text}");
        file.rows(0, Size::new(200, 100))
    }

    #[test]
    fn tables_as_spreadsheets_save_them_give_the_same_box() {
        for text in [
            &format!("{HEADER}a.jpg,200,100,cat,50,25,100,62.5\n"),
            &format!("{HEADER}\n{HEADER}\"a.jpg\", 200 ,100, cat,50,25,100,\"62,5\"\n,,,,,,,\n"),
            "sep=;\nMy boxes;;\n\nFile Name;Class;X Min;Y Min;X Max;Y Max;\na.jpg;cat;50;25;100;62,5;\n",
            "ymax\txmax\tymin\txmin\tnote\tlabel\timage\n62.5\t100\t25\t50\t\tcat\ta.jpg",
            "a.jpg,50,25,100,62.5,cat\nb.jpg,,,,,\n",
            "sep=;\nExported;today;;;;\na.jpg;50;25;100;62,5;cat;\n",
            &format!("{HEADER}a.jpg,200,100,cat,0.25,0.25,0.5,0.625\n"),
        ] {
            let boxes: Vec<_> = rows(text).rows.into_iter().map(|row| (row.class, row.corners)).collect();
            assert_eq!(boxes, [(Class::Name("cat".into()), [0.25, 0.25, 0.5, 0.625])], "{text}");
        }
    }

    #[test]
    fn a_row_that_cannot_be_read_names_its_line_and_cause() {
        for (row, cause) in [
            ("200,100,cat,1,2,\"1,234\",4", "thousands or decimals"),
            ("1.920,100,cat,1,2,3,4", "thousands or decimals"),
            ("200,100,cat,1,2,3", "ymax `` is not a number"),
            ("200,100,,1,2,3,4", "no class"),
            ("20,10,cat,1,2,21,12", "another width or height"),
        ] {
            let notes = rows(&format!("{HEADER}a.jpg,200,100,cat,5,5,50,50\n\na.jpg,{row}\n")).notes;
            assert!(notes[0].line == Some(4) && notes[0].detail.contains(cause), "{notes:?}");
        }
        let error = File::parse("filename,cat,dog\na.jpg,0,1\n", Path::new("a.csv")).err().unwrap().to_string();
        assert!(error.starts_with("a.csv:1: not a table of boxes"), "{error}");
    }
}
