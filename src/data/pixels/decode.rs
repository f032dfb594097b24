//! Decodes image files: any supported kind in general, and common JPEGs straight into a reused buffer.

use std::fs::File;
use std::io::{BufRead, Cursor, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{LockResult, Mutex, MutexGuard};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage, RgbaImage};
use zune_core::bytestream::{ZByteReaderTrait, ZCursor};
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::probe::fingerprint;
use super::{Bitmap, Fault, Filter, Resizer, depth, rare_jpeg, tiff};
use crate::geometry::Size;

pub const MAX_PIXELS: usize = 250_000_000;
pub const JPEG_START: [u8; 2] = [0xff, 0xd8];
const FILE_LIMIT: u64 = 1 << 30;
/// Above this many pixels only one thread decodes at a time, and its buffers are given back.
const HUGE_PIXELS: usize = 32_000_000;
static HUGE_TURN: Mutex<()> = Mutex::new(());

/// A decoded image, and what its file says of it.
pub struct Picture {
    pub image: RgbImage,
    /// How it has yet to be turned.
    pub orientation: Orientation,
    /// Its file has more than 8 bits a sample.
    pub deep: bool,
    /// Held for as long as the pixels are.
    pub turn: Turn,
}

pub type Turn = Option<LockResult<MutexGuard<'static, ()>>>;

pub fn within_limit(size: Size) -> Result<Size, Fault> {
    let Size { width, height } = size;
    match width.saturating_mul(height) {
        0 => Err("it has no pixels".into()),
        1..=MAX_PIXELS => Ok(size),
        _ => Err(format!(
            "{width}x{height} is over the limit of {} million pixels, so cut it into tiles",
            MAX_PIXELS / 1_000_000
        )
        .into()),
    }
}

/// Waits until no other thread decodes a huge image, if this one is huge.
pub fn take_turn(size: Size) -> Turn {
    (size.area() > HUGE_PIXELS).then(|| HUGE_TURN.lock())
}

pub fn read_file(path: &Path, bytes: &mut Vec<u8>) -> Result<(), Fault> {
    bytes.clear();
    let mut read = || {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        if length > FILE_LIMIT {
            return Err(std::io::Error::other("the file is over the limit of 1 GiB"));
        }
        bytes.reserve(length as usize + 1);
        file.take(FILE_LIMIT).read_to_end(bytes)
    };
    read().map(drop).map_err(Fault::from)
}

/// A decoder's bug on a damaged file must not end a run.
pub fn guarded<T>(decode: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err("it is damaged".into()))
}

/// The size of an image once it is turned.
pub fn turned(size: Size, orientation: Orientation) -> Size {
    if orientation.to_exif() >= 5 { Size::new(size.height, size.width) } else { size }
}

/// Reads the headers of a JPEG, PNG, BMP or WebP file, told by its content: the stored size, and how to turn it.
pub fn open<'a>(mut reader: impl BufRead + Seek + 'a) -> Result<(impl ImageDecoder + 'a, Size, Orientation), Fault> {
    match reader.fill_buf()? {
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => return Err(Fault::unsupported("it is HEIC, AVIF or a video")),
        [0, 0, 0, 12, b'j', b'P', ..] | [0xff, 0x4f, 0xff, 0x51, ..] => {
            return Err(Fault::unsupported("it is JPEG 2000"));
        }
        [0, 0, 0, 12, b'J', b'X', b'L', ..] | [0xff, 0x0a, ..] => return Err(Fault::unsupported("it is JPEG XL")),
        _ => {}
    }
    let mut reader = ImageReader::new(reader).with_guessed_format()?;
    if reader.format().is_none() {
        return Err("it is not an image, whatever its name says".into());
    }
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_PIXELS as u64 * 8);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, within_limit(Size::new(width as usize, height as usize))?, orientation))
}

/// Like [`open`], for the common kinds of JPEG alone, and without reading the rest of the file.
pub fn open_jpeg<R: ZByteReaderTrait>(reader: R) -> Result<(JpegDecoder<R>, Size, Orientation), Fault> {
    let options = DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(reader, options.jpeg_set_out_colorspace(ColorSpace::RGBA));
    decoder.decode_headers().map_err(|cause| format!("its JPEG header is damaged: {cause}"))?;
    // The decoder keeps the precision under this name.
    if let Some(bits) = decoder.info().map(|info| info.pixel_density).filter(|bits| *bits != 8) {
        return Err(Fault::unsupported(format_args!("it is a JPEG of {bits} bits")));
    }
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((decoder, within_limit(Size::new(width, height))?, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// Decodes any supported kind as it is stored. Transparency is dropped, as in OpenCV.
pub fn decode_any(file: &[u8]) -> Result<Picture, Fault> {
    if tiff::is_tiff(file) {
        return tiff::decode(file);
    }
    if file.starts_with(&JPEG_START) && open_jpeg(ZCursor::new(file)).is_err() {
        return rare_jpeg::decode(file);
    }
    let (decoder, stored, orientation) = open(Cursor::new(file))?;
    let (turn, deep) = (take_turn(stored), is_deep(&decoder));
    let image = DynamicImage::from_decoder(decoder)?;
    let image = match image.as_flat_samples_u16() {
        Some(flat) => depth::to_rgb(flat.samples, stored, flat.layout.channels.into(), image.color().has_color())?,
        None => image.into_rgb8(),
    };
    Ok(Picture { image, orientation, deep, turn })
}

pub fn is_deep(decoder: &impl ImageDecoder) -> bool {
    decoder.color_type().bytes_per_pixel() > decoder.color_type().channel_count()
}

pub fn upright(path: &Path) -> Result<Picture, Fault> {
    let mut bytes = Vec::new();
    read_file(path, &mut bytes)?;
    guarded(|| {
        let Picture { image, orientation, deep, turn } = decode_any(&bytes)?;
        let mut image = DynamicImage::from(image);
        image.apply_orientation(orientation);
        Ok(Picture { image: image.into_rgb8(), orientation: Orientation::NoTransforms, deep, turn })
    })
}

/// Loads images at a given size. Each thread has one, and keeps its buffers.
#[derive(Default)]
pub struct Decoder {
    pub file: Vec<u8>,
    pub resizer: Resizer,
    whole: Bitmap,
}

impl Decoder {
    /// Puts the upright image into `out` at `size`. Only the first `rows` rows are sure to be right.
    /// Returns the file's fingerprint.
    pub fn load(
        &mut self,
        path: &Path,
        size: Size,
        filter: Filter,
        rows: usize,
        out: &mut Bitmap,
    ) -> Result<u64, Fault> {
        read_file(path, &mut self.file)?;
        let fingerprint = fingerprint(&self.file, self.file.len() as u64);
        let result = guarded(|| {
            let bytes = &self.file[..];
            if bytes.starts_with(&JPEG_START) && self.load_jpeg(size, filter, rows, out).is_some() {
                return Ok(());
            }
            let Picture { image, orientation, turn: _turn, .. } = decode_any(&self.file)?;
            let stored = Size::new(image.width() as usize, image.height() as usize);
            self.whole.fill_from_rgb(&image, stored);
            self.resizer.resize(&self.whole, turned(size, orientation), filter, out);
            turn(out, orientation);
            Ok(())
        });
        if self.whole.bytes.len().max(self.file.len()) > HUGE_PIXELS * 4 {
            *self = Self::default();
        }
        result.map(|()| fingerprint)
    }

    /// `None` leaves the file to the general decoder, which copes with more and words the fault.
    fn load_jpeg(&mut self, size: Size, filter: Filter, rows: usize, out: &mut Bitmap) -> Option<()> {
        let (mut jpeg, stored, orientation) = open_jpeg(ZCursor::new(&self.file[..])).ok()?;
        jpeg.input_colorspace().filter(|space| matches!(space, ColorSpace::YCbCr | ColorSpace::Luma))?;
        let _turn = take_turn(stored);
        // Shrinking comes before turning, which then has fewer pixels to move.
        let size = turned(size, orientation);
        let upright = orientation == Orientation::NoTransforms;
        let rows = if upright { ((rows + 1) * stored.height).div_ceil(size.height) + 1 } else { stored.height };
        let target = if size == stored { &mut *out } else { &mut self.whole };
        decode_rows(&mut jpeg, target.reshape(stored), stored.width * 4, rows.min(stored.height))?;
        if size != stored {
            self.resizer.resize(&self.whole, size, filter, out);
        }
        turn(out, orientation);
        Some(())
    }
}

/// Stops once `rows` rows are done: a mosaic often shows only the top of an image.
fn decode_rows(jpeg: &mut JpegDecoder<ZCursor<&[u8]>>, bytes: &mut [u8], stride: usize, rows: usize) -> Option<()> {
    let (mut session, mut done) = (jpeg.scanline_output(), 0);
    while done < rows {
        match session.read_scanlines(&mut bytes[done * stride..], stride).ok()? {
            ScanlineReadStatus::RowsProcessed { rows: more @ 1.. } => done += more,
            _ => return None,
        }
    }
    Some(())
}

fn turn(bitmap: &mut Bitmap, orientation: Orientation) {
    if orientation != Orientation::NoTransforms {
        let Bitmap { size, mut bytes } = std::mem::take(bitmap);
        bytes.truncate(size.area() * 4);
        let image = RgbaImage::from_raw(size.width as u32, size.height as u32, bytes);
        let mut image = DynamicImage::from(image.expect("a bitmap's buffer fits its size"));
        image.apply_orientation(orientation);
        *bitmap = Bitmap { size: turned(size, orientation), bytes: image.into_bytes() };
    }
}
