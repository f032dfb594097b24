//! The first page of a TIFF or BigTIFF file, in any layout.

use std::io::Cursor;

use image::metadata::Orientation;
use oxiarc_tiff::{Decoder, Limits, PhotometricInterpretation as Colours, Samples, colour};

use super::decode::{MAX_PIXELS, Picture, take_turn, within_limit};
use super::{Fault, depth};
use crate::geometry::Size;

pub fn is_tiff(start: &[u8]) -> bool {
    matches!(start, [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..])
}

pub fn decode(file: &[u8]) -> Result<Picture, Fault> {
    let mut limits = Limits::default();
    limits.max_image_bytes = MAX_PIXELS * 8;
    limits.decoding_buffer_size = limits.max_image_bytes;
    limits.intermediate_buffer_size = limits.max_image_bytes;
    limits.ifd_value_size = file.len();
    let mut decoder = Decoder::new(Cursor::new(file))?.with_limits(limits);
    let (width, height) = decoder.dimensions()?;
    let size = within_limit(Size::new(width as usize, height as usize))?;
    let turn = take_turn(size);
    let samples = decoder.read_image()?;
    let info = decoder.info()?;
    let (bits, channels) = (info.bits_per_sample.first().copied().unwrap_or(1), info.samples_per_pixel.into());
    let coloured = info.photometric == Colours::Rgb;
    let inverted = info.photometric == Colours::WhiteIsZero;
    let image = if bits < 8 || !(coloured || inverted || info.photometric == Colours::BlackIsZero) {
        depth::from_rgb(colour::to_rgb8(info, &samples)?, size)?
    } else {
        let mut image = match samples {
            Samples::U8(rgb) if coloured && channels == 3 => depth::from_rgb(rgb, size),
            Samples::U8(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::U16(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::U32(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::U64(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::I8(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::I16(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::I32(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::I64(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::F16(_) => depth::to_rgb(&samples.f16_to_f32().unwrap_or_default(), size, channels, coloured),
            Samples::F32(samples) => depth::to_rgb(&samples, size, channels, coloured),
            Samples::F64(samples) => depth::to_rgb(&samples, size, channels, coloured),
            _ => Err(Fault::unsupported("TIFF with this type of samples")),
        }?;
        if inverted {
            image::imageops::invert(&mut image);
        }
        image
    };
    let orientation = u8::try_from(info.orientation.to_u16()).ok().and_then(Orientation::from_exif);
    Ok(Picture { image, orientation: orientation.unwrap_or(Orientation::NoTransforms), deep: bits > 8, turn })
}
