//! Palette TIFF, which the TIFF decoder refuses. Its indices are decoded as greys, and looked up here.

const BITS_PER_SAMPLE: usize = 258;
const INTERPRETATION: usize = 262;
const COLOUR_MAP: usize = 320;
const GREYS: u8 = 1;
const PALETTE: usize = 3;

/// If the first image of a TIFF file has an 8-bit palette, relabels it as grey and returns the palette.
pub fn take(file: &mut [u8]) -> Option<Vec<[u8; 3]>> {
    let big_endian = match file.get(..4)? {
        b"II*\0" => false,
        b"MM\0*" => true,
        _ => return None,
    };
    let number = |at: usize, length: usize| {
        let bytes = file.get(at..)?.get(..length)?;
        let byte = |index: usize| usize::from(bytes[if big_endian { index } else { length - 1 - index }]);
        Some((0..length).fold(0, |number, index| number << 8 | byte(index)))
    };
    // A directory is a count and then entries of 12 bytes: a tag, a type, a count, and a value or its offset.
    let directory = number(4, 4)?;
    let entries = (0..number(directory, 2)?).map(|index| directory + 2 + 12 * index);
    let value_of = |tag| entries.clone().find(|&entry| number(entry, 2) == Some(tag)).map(|entry| entry + 8);
    let interpretation = value_of(INTERPRETATION)?;
    if number(interpretation, 2)? != PALETTE || number(value_of(BITS_PER_SAMPLE)?, 2)? != 8 {
        return None;
    }
    // All reds, then all greens, then all blues, in 16 bits.
    let map = number(value_of(COLOUR_MAP)?, 4)?;
    let level = |index: usize| number(map.checked_add(2 * index)?, 2).map(|level| (level >> 8) as u8);
    let palette = (0..256).map(|index| Some([level(index)?, level(256 + index)?, level(512 + index)?]));
    let palette = palette.collect::<Option<_>>()?;
    file[interpretation + usize::from(big_endian)] = GREYS;
    Some(palette)
}
