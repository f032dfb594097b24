use std::io::Cursor;
use std::path::PathBuf;

use image::{DynamicImage, ImageFormat, Rgb};

use super::*;

const RED: [u8; 3] = [220, 30, 30];
const BLUE: [u8; 3] = [40, 80, 200];

/// Blue with a red top left quarter, like the files in `tests/fixtures/images`.
fn flag(width: u32, height: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| Rgb(if x < width / 2 && y < height / 2 { RED } else { BLUE })).into()
}

fn encoded(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn with_orientation(jpeg: &[u8], orientation: u8) -> Vec<u8> {
    let exif = [b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0", &[orientation][..], &[0; 6]];
    [&jpeg[..2], &exif.concat(), &jpeg[2..]].concat()
}

fn saved(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::with_suffix(".JPG").unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn loaded(path: &Path, size: Size, filter: Filter, rows: usize) -> Bitmap {
    let mut bitmap = Bitmap::default();
    Decoder::default().load(path, size, filter, rows, &mut bitmap).unwrap();
    bitmap
}

/// Asserts the size that the scan finds, and the colour in the middle of each quarter for every way to load.
#[track_caller]
fn assert_shows(path: &Path, size: Size, quarters: [[u8; 3]; 4]) {
    assert_eq!(probe(path).map(|probe| (probe.size(), probe.cut_off)), Ok((size, false)), "{}", path.display());
    let half = Size::new(size.width / 2, size.height / 2);
    let mut images = vec![Bitmap::from_rgb(&load_image(path).unwrap(), size)];
    images.extend(
        [(size, Filter::Bilinear), (half, Filter::Bilinear), (half, Filter::Area)]
            .map(|(size, filter)| loaded(path, size, filter, size.height)),
    );
    for (way, image) in images.iter().enumerate() {
        for ([x, y], expected) in [[1, 1], [3, 1], [1, 3], [3, 3]].into_iter().zip(quarters) {
            let found = image.row(image.size.height * y / 4)[image.size.width * x / 4];
            assert!(
                found.iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 12),
                "{} by way {way}: {found:?}",
                path.display()
            );
        }
    }
}

#[test]
fn every_kind_of_image_loads_alike_whatever_its_name() {
    let (image, size) = (flag(32, 16), Size::new(32, 16));
    let (deep, with_alpha) = (image.to_rgb16().into(), image.to_rgba8().into());
    let formats = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Bmp, ImageFormat::Tiff, ImageFormat::WebP];
    let others = [(&deep, ImageFormat::Png), (&deep, ImageFormat::Tiff), (&with_alpha, ImageFormat::Png)];
    for (image, format) in formats.map(|format| (&image, format)).into_iter().chain(others) {
        assert_shows(saved(&encoded(image, format)).path(), size, [RED, BLUE, BLUE, BLUE]);
    }
    let fixtures = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/images");
    let usual = ["palette.png", "palette.tif", "cmyk.jpg", "cmyk.tif", "progressive.jpg", "rgb.jpg"];
    let rare = ["arithmetic.jpg", "lzw-tiles.tif", "planar-tiles.tif", "ycbcr-jpeg.tif", "big.tif", "palette4.tif"];
    for name in usual.into_iter().chain(rare) {
        assert_shows(&fixtures.join(name), size, [RED, BLUE, BLUE, BLUE]);
    }
    let grey = image.to_luma8();
    let (light, dark) = ([grey[(0, 0)][0]; 3], [grey[(31, 0)][0]; 3]);
    for format in [ImageFormat::Png, ImageFormat::Jpeg] {
        assert_shows(saved(&encoded(&grey.clone().into(), format)).path(), size, [light, dark, dark, dark]);
    }
}

#[test]
fn twelve_bits_in_a_16_bit_file_load_at_full_brightness_and_are_noticed() {
    let mut twelve = flag(32, 16).into_rgb16();
    twelve.iter_mut().for_each(|sample| *sample >>= 4);
    for format in [ImageFormat::Png, ImageFormat::Tiff] {
        let file = saved(&encoded(&twelve.clone().into(), format));
        assert_shows(file.path(), Size::new(32, 16), [RED, BLUE, BLUE, BLUE]);
        assert!(probe(file.path()).unwrap().deep);
        assert!(!probe(saved(&encoded(&flag(32, 16), format)).path()).unwrap().deep);
    }
}

#[test]
fn a_kind_that_nothing_reads_is_unsupported_and_a_broken_file_is_not() {
    let tiff = encoded(&noise(64, 64), ImageFormat::Tiff);
    let mut lerc = tiff.clone();
    let compression = lerc.windows(8).rposition(|entry| entry == [3, 1, 3, 0, 1, 0, 0, 0]).unwrap() + 8;
    lerc[compression..compression + 2].copy_from_slice(&34887_u16.to_le_bytes());
    let mut hierarchical = encoded(&flag(16, 16), ImageFormat::Jpeg);
    let frame = hierarchical.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    hierarchical[frame + 1] = 0xc5;
    for bytes in [&lerc[..], &hierarchical[..], b"GIF89a and more", b"\0\0\0\x18ftypheic"] {
        let fault = probe(saved(bytes).path()).unwrap_err();
        assert!(fault.unsupported && !fault.to_string().contains("damaged"), "{fault}");
    }
    assert!(!probe(saved(&tiff[..tiff.len() / 2]).path()).unwrap_err().unsupported);
}

#[test]
fn all_eight_exif_orientations_are_applied() {
    let jpeg = encoded(&flag(32, 16), ImageFormat::Jpeg);
    for (orientation, red) in (1..).zip([0, 1, 3, 2, 0, 1, 3, 2]) {
        let size = if orientation < 5 { Size::new(32, 16) } else { Size::new(16, 32) };
        let quarters = std::array::from_fn(|quarter| if quarter == red { RED } else { BLUE });
        assert_shows(saved(&with_orientation(&jpeg, orientation)).path(), size, quarters);
    }
}

fn noise(width: u32, height: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([(x * 37 + y * y) as u8, (x * y) as u8, (y * 91) as u8])).into()
}

#[test]
fn stopping_early_gives_the_same_first_rows() {
    let file = saved(&encoded(&noise(40, 100), ImageFormat::Jpeg));
    for size in [Size::new(40, 100), Size::new(26, 64), Size::new(64, 160)] {
        let whole = loaded(file.path(), size, Filter::Bilinear, size.height).to_rgb();
        for rows in [1, 8, 13, 26, 40] {
            let (part, length) = (loaded(file.path(), size, Filter::Bilinear, rows).to_rgb(), rows * size.width * 3);
            assert!(part[..length] == whole[..length] && part != whole, "{rows} rows of {size:?}");
        }
    }
}

#[test]
fn a_cut_off_jpeg_is_used_and_one_with_a_trailer_is_whole() {
    let (jpeg, size) = (encoded(&noise(64, 64), ImageFormat::Jpeg), Size::square(64));
    assert!(!probe(saved(&[&jpeg[..], &[7; 2000]].concat()).path()).unwrap().cut_off);
    let (whole, cut) = (saved(&jpeg), saved(&jpeg[..jpeg.len() * 2 / 3]));
    assert!(probe(cut.path()).unwrap().cut_off);
    let [whole, cut] = [whole, cut].map(|file| loaded(file.path(), size, Filter::Bilinear, 64).to_rgb());
    assert!(whole[..whole.len() / 2] == cut[..cut.len() / 2] && whole != cut);
}

#[test]
fn an_unusable_image_says_why() {
    let png = encoded(&noise(64, 64), ImageFormat::Png);
    let mut giant = encoded(&flag(16, 16), ImageFormat::Jpeg);
    let frame = giant.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    giant[frame + 5..frame + 9].fill(0xf0);
    for (bytes, cause) in [
        (&png[..png.len() / 2], "cut off"),
        (&giant[..], "limit of 250 million pixels"),
        (&encoded(&flag(9, 20), ImageFormat::Png)[..], "each side"),
        (b"", "empty"),
        (b"version https://git-lfs", "git lfs pull"),
    ] {
        let fault = probe(saved(bytes).path()).unwrap_err().to_string();
        assert!(fault.contains(cause), "{fault}");
    }
    assert!(load_image(saved(&giant).path()).unwrap_err().to_string().contains("limit"));
}

/// `PROPTEST_CASES` makes a fuzzer of it. Nothing here catches a panic.
#[test]
fn damaged_files_of_the_rare_kinds_give_pixels_or_a_fault() {
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/images");
    let names = [
        "arithmetic.jpg",
        "lzw-tiles.tif",
        "planar-tiles.tif",
        "ycbcr-jpeg.tif",
        "big.tif",
        "palette4.tif",
        "cmyk.tif",
    ];
    let files = names.map(|name| std::fs::read(folder.join(name)).unwrap()).to_vec();
    let edits = proptest::collection::vec(proptest::arbitrary::any::<(Index, u8)>(), 1..4);
    let config = Config { cases: 300, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(contextualize_config(config)).run(&(select(files), edits), |(mut file, edits)| {
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut file) = byte);
        proptest::prop_assert!(decode::decode_any(&file).ok().is_none_or(|picture| !picture.image.is_empty()));
        Ok(())
    });
    outcome.unwrap();
}
