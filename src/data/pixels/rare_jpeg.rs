//! JPEG with arithmetic coding or more than 8 bits, which the fast decoder does not read.

use image::metadata::Orientation;
use oxiarc_jpeg::{ColorSpace, DecodeOptions, Decoder};

use super::decode::{MAX_PIXELS, Picture, take_turn, within_limit};
use super::{Fault, depth};
use crate::geometry::Size;

pub fn decode(file: &[u8]) -> Result<Picture, Fault> {
    let mut options = DecodeOptions { tolerate_truncated: true, ..DecodeOptions::default() };
    // Our own limit is applied below, in our own words.
    options.limits.max_pixels = u64::MAX;
    options.limits.max_output_bytes = MAX_PIXELS as u64 * 8;
    let mut decoder = Decoder::with_options(file, options);
    let info = decoder.read_info()?;
    let size = within_limit(Size::new(info.width.into(), info.height.into()))?;
    if !matches!(info.output_color_space, ColorSpace::Luma | ColorSpace::Rgb) {
        return Err(Fault::unsupported("CMYK JPEG with arithmetic coding or more than 8 bits"));
    }
    let (turn, channels) = (take_turn(size), info.output_components());
    let image = depth::to_rgb(&decoder.decode_u16()?, size, channels, channels == 3)?;
    let orientation = decoder.exif().and_then(Orientation::from_exif_chunk).unwrap_or(Orientation::NoTransforms);
    Ok(Picture { image, orientation, deep: info.precision > 8, turn })
}
