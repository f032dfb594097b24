//! The pictures that `detect` saves: images with their boxes drawn, and cut-outs.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::{GenericImageView, ImageFormat, RgbImage};

use super::Detection;
use super::files::{Stems, file_name, unsavable, write_file};
use crate::error::Result;
use crate::report::{BoxMark, draw_boxes};

/// How boxes are drawn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub line_thickness: u32,
    pub hide_labels: bool,
    pub hide_conf: bool,
}

impl Style {
    pub(super) fn draw(&self, image: &mut RgbImage, detections: &[Detection]) {
        let marks = detections.iter().map(|found| BoxMark {
            xyxy: found.xyxy,
            class: found.class,
            name: (!self.hide_labels).then_some(found.name.as_str()),
            confidence: (!self.hide_labels && !self.hide_conf).then_some(found.confidence),
        });
        draw_boxes(image, &marks.collect::<Vec<_>>(), self.line_thickness);
    }
}

/// Saves in the format that the extension names, or else as JPEG.
pub fn save(path: &Path, image: &RgbImage) -> Result<()> {
    let mut bytes = Cursor::new(Vec::new());
    let encoded = match ImageFormat::from_path(path) {
        Ok(format) if format != ImageFormat::Jpeg && format.writing_enabled() => image.write_to(&mut bytes, format),
        _ => JpegEncoder::new_with_quality(&mut bytes, 95).encode_image(image),
    };
    encoded.map_err(|cause| unsavable(path, cause))?;
    write_file(path, bytes.get_ref())
}

/// Saves each detection with a small margin as `crops/CLASS/STEM.jpg`, then `STEM.2.jpg` and so on. A number is
/// passed over if that name is among the `stems` of all images.
pub fn save_crops(folder: &Path, stem: &str, stems: &Stems, image: &RgbImage, detections: &[Detection]) -> Result<()> {
    let mut counts: HashMap<String, usize> = HashMap::new();
    for found in detections {
        let span = |axis: usize, side: u32| {
            let (low, high) = (found.xyxy[axis], found.xyxy[axis + 2]);
            let margin = 0.01 * (high - low) + 5.0;
            let start = ((low - margin) as u32).min(side - 1);
            (start, ((high + margin) as u32).clamp(start + 1, side) - start)
        };
        let ((left, width), (top, height)) = (span(0, image.width()), span(1, image.height()));
        let class = folder_name(&found.name);
        let count = counts.entry(class.to_lowercase()).and_modify(|count| *count += 1).or_insert(1);
        while *count > 1 && stems.has(&format!("{stem}.{count}")) {
            *count += 1;
        }
        let file = file_name(stem, &if *count == 1 { ".jpg".into() } else { format!(".{count}.jpg") });
        save(&folder.join("crops").join(class).join(file), &image.view(left, top, width, height).to_image())?;
    }
    Ok(())
}

/// A class name as one path component that Windows accepts too. Names come from a weights file, so they can be anything.
fn folder_name(class: &str) -> String {
    let safe = |c: char| if c.is_control() || r#"<>:"/\|?*"#.contains(c) { '_' } else { c };
    let name: String = class.chars().take(60).map(safe).collect();
    let name = name.trim_end_matches(['.', ' ']);
    let base = name.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
    let is_port = matches!(base.as_bytes(), [b'C', b'O', b'M', b'0'..=b'9'] | [b'L', b'P', b'T', b'0'..=b'9']);
    let is_reserved = is_port || ["", "CON", "PRN", "AUX", "NUL"].contains(&base.as_str());
    if is_reserved { format!("_{name}") } else { name.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_class_name_leads_out_of_the_crops_folder() {
        let names = ["traffic light", "猫", "../../x", "..", r"C:\x", "", "nul", "Com1.a"].map(folder_name);
        assert_eq!(names, ["traffic light", "猫", "_.._.._x", "_", "C__x", "_", "_nul", "_Com1.a"]);
    }

    #[test]
    fn crops_have_a_margin_and_stop_at_the_edge_and_leave_another_images_name_alone() {
        let folder = tempfile::tempdir().unwrap();
        let found = |xyxy| Detection { class: 0, name: "cat".into(), confidence: 0.5, xyxy };
        let detections = [found([10.0, 10.0, 20.0, 15.0]), found([40.0, 30.0, 40.0, 30.0])];
        save_crops(folder.path(), "a", &Stems::of(&["a.2".into()]), &RgbImage::new(40, 30), &detections).unwrap();
        let size = |file| image::image_dimensions(folder.path().join("crops/cat").join(file)).unwrap();
        assert_eq!([size("a.jpg"), size("a.3.jpg")], [(21, 16), (5, 5)]);
    }
}
