//! What a scan learns of an image from its two ends. Only TIFF, a rare kind of JPEG and a file that looks cut
//! off are decoded.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::decode::{JPEG_START, guarded, is_deep, open, open_jpeg, read_file, turned, upright};
use super::{Fault, tiff};
use crate::geometry::Size;

const MIN_SIDE: usize = 10;
const TAIL_BYTES: u64 = 1024;
const JPEG_END: [u8; 2] = [0xff, 0xd9];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// After EXIF rotation.
    width: u32,
    height: u32,
    /// It ends early, but what there is can be decoded.
    pub cut_off: bool,
    /// It has more than 8 bits a sample.
    pub deep: bool,
    /// Equal for copies of one file, and seldom for others.
    pub fingerprint: u64,
}

impl Probe {
    pub fn size(self) -> Size {
        Size::new(self.width as usize, self.height as usize)
    }
}

/// Of a file of `length` bytes that ends with `end`.
pub fn fingerprint(end: &[u8], length: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&end[end.len().saturating_sub(TAIL_BYTES as usize)..], length)
}

struct Ends {
    length: u64,
    head: Vec<u8>,
    tail: Vec<u8>,
}

impl Ends {
    /// Leaves the file at its start.
    fn of(mut file: &File) -> io::Result<Self> {
        let (length, mut head, mut tail) =
            (file.metadata()?.len(), Vec::new(), Vec::with_capacity(TAIL_BYTES as usize));
        file.take(8).read_to_end(&mut head)?;
        file.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut tail)?;
        file.rewind()?;
        Ok(Self { length, head, tail })
    }

    /// Whether the file ends where its format says, if it does say.
    fn look_whole(&self) -> bool {
        let has =
            |stated: [u8; 4], extra: u64| (64..=self.length).contains(&(u64::from(u32::from_le_bytes(stated)) + extra));
        match self.head[..] {
            [0xff, 0xd8, ..] => self.tail.ends_with(&JPEG_END),
            [0x89, b'P', ..] => self.tail.windows(4).any(|chunk| chunk == b"IEND"),
            [b'B', b'M', a, b, c, d, ..] => has([a, b, c, d], 0),
            [b'R', b'I', b'F', b'F', a, b, c, d] => has([a, b, c, d], 8),
            _ => true,
        }
    }
}

pub fn probe(path: &Path) -> Result<Probe, Fault> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err("it is not a regular file".into());
    }
    let file = File::open(path)?;
    let ends = Ends::of(&file)?;
    if ends.head.starts_with(b"version ") {
        return Err("it is a Git LFS pointer, so run `git lfs pull`".into());
    } else if ends.length == 0 {
        return Err("the file is empty".into());
    }
    let (is_jpeg, mut reader) = (ends.head.starts_with(&JPEG_START), BufReader::new(file));
    let decoded = || {
        let picture = upright(path)?;
        Ok((Size::new(picture.image.width() as usize, picture.image.height() as usize), picture.deep))
    };
    let (size, deep) = guarded(|| match is_jpeg {
        true => open_jpeg(&mut reader)
            .map_or_else(|_| decoded(), |(_, size, orientation)| Ok((turned(size, orientation), false))),
        // A TIFF file cannot be told whole by its ends.
        false if tiff::is_tiff(&ends.head) => decoded(),
        false => open(&mut reader).map(|(decoder, size, orientation)| (turned(size, orientation), is_deep(&decoder))),
    })?;
    if size.width.min(size.height) < MIN_SIDE {
        return Err(format!("it is {}x{}, but each side must have {MIN_SIDE} pixels", size.width, size.height).into());
    }
    let mut cut_off = false;
    if !ends.look_whole() {
        if is_jpeg {
            // Phones append videos and notes, so the end may be anywhere after the headers and their thumbnail.
            let mut bytes = Vec::new();
            read_file(path, &mut bytes)?;
            let scan = reader.stream_position().unwrap_or(0) as usize;
            cut_off = !bytes.get(scan..).unwrap_or_default().windows(2).any(|marker| marker == JPEG_END);
        }
        if cut_off || !is_jpeg {
            drop(upright(path).map_err(|cause| format!("it is cut off or damaged: {cause}"))?);
        }
    }
    let fingerprint = fingerprint(&ends.tail, ends.length);
    Ok(Probe { width: size.width as u32, height: size.height as u32, cut_off, deep, fingerprint })
}
