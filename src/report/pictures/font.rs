//! Glyphs: from the embedded DejaVu Sans, and for the scripts that it lacks from a font file, if there is one.

use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

use ab_glyph::{Font, FontArc, FontVec, GlyphId, ScaleFont, point};

use crate::report::words;

static EMBEDDED: LazyLock<FontArc> =
    LazyLock::new(|| FontArc::try_from_slice(dejavu::sans::regular()).expect("the embedded font is valid"));

/// Where Windows, macOS and the common Linux systems keep fonts with Chinese, Japanese and Korean.
const WINDOWS_FONTS: [&str; 3] = ["msyh.ttc", "YuGothR.ttc", "malgun.ttf"];
const OTHER_FONTS: [&str; 7] = [
    "/usr/share/fonts/opentype/noto/NotoSansCJK-Regular.ttc",
    "/usr/share/fonts/noto-cjk/NotoSansCJK-Regular.ttc",
    "/usr/share/fonts/google-noto-sans-cjk-fonts/NotoSansCJK-Regular.ttc",
    "/usr/share/fonts/truetype/wqy/wqy-microhei.ttc",
    "/usr/share/fonts/truetype/droid/DroidSansFallbackFull.ttf",
    "/System/Library/Fonts/Hiragino Sans GB.ttc",
    "/System/Library/Fonts/AppleSDGothicNeo.ttc",
];

/// Each file is read when the fonts before it first lack a glyph.
static FALLBACKS: LazyLock<Vec<(PathBuf, OnceLock<Option<FontArc>>)>> = LazyLock::new(|| {
    let chosen = std::env::var_os("YOLOTRAIN_FONT").map(PathBuf::from);
    let system: Vec<PathBuf> = match std::env::var_os("WINDIR").filter(|_| cfg!(windows)) {
        Some(windows) => WINDOWS_FONTS.map(|name| PathBuf::from(&windows).join("Fonts").join(name)).into(),
        None => OTHER_FONTS.map(PathBuf::from).into(),
    };
    chosen.into_iter().chain(system).map(|path| (path, OnceLock::new())).collect()
});

fn glyph(c: char) -> Option<(&'static FontArc, GlyphId)> {
    let load = |path| Some(FontArc::new(FontVec::try_from_vec_and_index(std::fs::read(path).ok()?, 0).ok()?));
    let fallbacks = FALLBACKS.iter().filter_map(|(path, font)| font.get_or_init(|| load(path)).as_ref());
    std::iter::once(&*EMBEDDED).chain(fallbacks).map(|font| (font, font.glyph_id(c))).find(|(_, id)| id.0 != 0)
}

/// Whether `text` reads right as glyphs set from left to right. Hebrew, Arabic and the scripts of India do not.
pub fn can_draw(text: &str) -> bool {
    let needs_shaping = |c| matches!(c, '\u{590}'..='\u{DFF}' | '\u{F00}'..='\u{109F}' | '\u{1780}'..='\u{17FF}');
    text.chars().all(|c| !needs_shaping(c) && glyph(c).is_some())
}

/// A class's name as pictures show it: its number, if the name cannot be drawn.
pub fn class_name(name: &str, class: usize) -> String {
    let name = words::printable(name);
    if !name.trim().is_empty() && can_draw(&name) { name } else { format!("class {class}") }
}

/// [`class_name`] from a list.
pub fn name_in(names: &[String], class: usize) -> String {
    class_name(names.get(class).map_or("", String::as_str), class)
}

/// Sets one line with an em of `size` pixels, calling `place` with each glyph. Returns its width.
fn set(text: &str, size: f32, mut place: impl FnMut(&FontArc, ab_glyph::Glyph)) -> f32 {
    let mut x = 0.0;
    for c in text.chars() {
        let (font, id) = glyph(c).unwrap_or((&EMBEDDED, GlyphId(0)));
        let scale = size * font.height_unscaled() / font.units_per_em().unwrap_or(1000.0);
        // Capitals are 0.73 em tall, so this baseline centres them on y = 0.
        place(font, id.with_scale_and_position(scale, point(x, (0.36 * size).round())));
        x += font.as_scaled(scale).h_advance(id);
    }
    x
}

pub fn width(text: &str, size: f32) -> i32 {
    set(text, size, |_, _| ()).ceil() as i32
}

/// `text`, cut with an ellipsis if it is wider than `limit` pixels.
pub fn fit(text: &str, size: f32, limit: i32) -> String {
    if width(text, size) <= limit {
        return text.to_owned();
    }
    let cuts = text.char_indices().map(|(end, _)| format!("{}…", &text[..end]));
    cuts.take_while(|cut| width(cut, size) <= limit).last().unwrap_or_default()
}

/// Calls `ink` with x, y and coverage for each pixel of a line that starts at x = 0 and is centred on y = 0.
pub fn rasterize(text: &str, size: f32, ink: &mut dyn FnMut(i32, i32, f32)) {
    set(text, size, |font, glyph| {
        if let Some(outline) = font.outline_glyph(glyph) {
            let corner = outline.px_bounds().min;
            outline.draw(|x, y, coverage| ink(corner.x as i32 + x as i32, corner.y as i32 + y as i32, coverage));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_cannot_be_drawn_becomes_its_number() {
        for name in ["Größe", "кошка", "γάτα", "mèo đen"] {
            assert_eq!(class_name(name, 4), name);
        }
        for name in ["قطة", "बिल्ली", "\u{10FFFD}", " "] {
            assert_eq!(class_name(name, 4), "class 4");
        }
    }

    #[test]
    fn long_text_is_cut_to_fit() {
        let cut = fit(&"wide ".repeat(50), 20.0, 100);
        assert!(cut.starts_with("wide") && cut.ends_with('…') && width(&cut, 20.0) <= 100, "{cut}");
    }
}
