//! The loader as a whole, on small generated datasets.

use std::collections::BTreeSet;
use std::sync::Arc;

use image::{Rgb, RgbImage};
use tempfile::TempDir;

use super::*;
use crate::geometry::{Input, Rect, Size};
use crate::net::batch::{Batch, Target};

pub const QUIET: Progress = &|_, _, _| ();
const SIDE: usize = 64;

/// A training split in which image `i` is black with one white block of class `i`.
/// Images are wide, square and tall in turn. Every second label is a polygon.
pub fn blocks(count: usize, extension: &str) -> (TempDir, Arc<Split>) {
    let folder = tempfile::tempdir().unwrap();
    for index in 0..count {
        let (width, height) = [(64, 24), (80, 80), (32, 64)][index % 3];
        let white = |x, y| (2..5).contains(&(x * 8 / width)) && (3..6).contains(&(y * 8 / height));
        let image = RgbImage::from_fn(width, height, |x, y| Rgb([if white(x, y) { 255 } else { 0 }; 3]));
        image.save(folder.path().join(format!("{index:02}.{extension}"))).unwrap();
        let row = ["0.4375 0.5625 0.375 0.375", "0.25 0.375 0.625 0.375 0.625 0.75 0.25 0.75"][index % 2];
        std::fs::write(folder.path().join(format!("{index:02}.txt")), format!("{index} {row}")).unwrap();
    }
    let config = DataConfig::parse(&format!("train: .\nnc: {count}"), "data.yaml".into(), folder.path()).unwrap();
    let dataset = Dataset::load(&config, &[Task::Train], &ScanOptions::default(), QUIET).unwrap();
    (folder, dataset.split(Task::Train).clone())
}

pub fn settings(augment: Augment) -> LoaderSettings {
    LoaderSettings { batch_size: 4, augment, workers: 2, ..LoaderSettings::default() }
}

pub fn loader(split: &Arc<Split>, settings: &LoaderSettings) -> Loader {
    Loader::start(ImageSource::for_training(split, SIDE, settings.augment.pipeline).into(), settings.clone(), 0, 0)
}

pub fn take(mut loader: Loader, count: usize) -> Vec<Batch> {
    let next = |_| {
        let batch = loader.next_batch().unwrap();
        loader.recycle(batch.clone());
        batch
    };
    (0..count).map(next).collect()
}

pub fn classes(batches: &[Batch]) -> Vec<u32> {
    batches.iter().flat_map(|batch| &batch.targets).map(|target| target.class).collect()
}

pub fn in_pixels(batch: &Batch, target: &Target) -> Rect<Input> {
    Rect::<Input>::from_xywh(target.xywh).map(|x| x * batch.images.width as f32, |y| y * batch.images.height as f32)
}

/// The bounds of an image's white pixels that lie within `margin` of `rect`.
pub fn white_near(batch: &Batch, image: u32, rect: Rect<Input>, margin: f32) -> Option<Rect<Input>> {
    let (width, height) = (batch.images.width, batch.images.height);
    let white = |at: &usize| batch.images.pixels[(image as usize * width * height + at) * 3] > 140;
    let points = (0..width * height).filter(white).map(|at| [(at % width) as f32 + 0.5, (at / width) as f32 + 0.5]);
    let near = |&[x, y]: &[f32; 2]| {
        x > rect.x1 - margin && x < rect.x2 + margin && y > rect.y1 - margin && y < rect.y2 + margin
    };
    Rect::around(points.filter(near).flat_map(|[x, y]| [[x - 0.5, y - 0.5], [x + 0.5, y + 0.5]]))
}

#[test]
fn boxes_stay_on_their_objects_under_every_geometric_change() {
    let (_folder, split) = blocks(7, "png");
    let mosaic = settings(Augment { hsv_h: 0.0, hsv_s: 0.0, hsv_v: 0.0, flipud: 0.5, ..Augment::default() });
    let tilt = Augment {
        degrees: 30.0,
        shear: 5.0,
        perspective: 0.001,
        translate: 0.05,
        scale: 0.1,
        mosaic: 0.0,
        ..mosaic.augment
    };
    // Objects in neighbouring quarters must not touch.
    let apart = Augment { mosaic: 0.0, scale: 0.2, ..mosaic.augment };
    // Labels lie up to a pixel beside their objects, as in YOLOv5. A turned block's corners are fainter than that.
    for (name, settings, tolerance) in [
        ("mosaic", mosaic.clone(), 1.5),
        ("rect", LoaderSettings { rect: true, ..mosaic.clone() }, 1.5),
        ("multi-scale", LoaderSettings { multi_scale: 0.5, ..mosaic.clone() }, 2.5),
        ("quad", LoaderSettings { quad: true, ..settings(apart) }, 2.5),
        ("tilt", settings(tilt), 2.5),
    ] {
        let batches = take(loader(&split, &settings), 8);
        assert!(classes(&batches).len() >= 12, "{name}");
        for (batch, target) in batches.iter().flat_map(|batch| batch.targets.iter().map(move |target| (batch, target)))
        {
            let rect = in_pixels(batch, target);
            let seen =
                white_near(batch, target.image, rect, 3.0).unwrap_or_else(|| panic!("{name}: nothing at {rect:?}"));
            let close = seen.corners().iter().zip(rect.corners()).all(|(a, b)| (a - b).abs() <= tolerance);
            assert!(close, "{name}: the object is at {seen:?}, its box at {rect:?}");
        }
    }
}

#[test]
fn without_augmentation_a_sample_is_its_letterboxed_image() {
    let (_folder, split) = blocks(1, "png");
    let batch = take(loader(&split, &settings(Augment::NONE)), 1).remove(0);
    let grey = vec![114; SIDE * 20 * 3];
    assert!(
        batch.images.pixels == [&grey[..], load_image(&split.samples[0].path).unwrap().as_raw(), &grey[..]].concat()
    );
    assert_eq!(in_pixels(&batch, &batch.targets[0]), Rect::new(16.0, 29.0, 40.0, 38.0));
}

#[test]
fn copy_paste_adds_mirrored_objects_with_their_labels() {
    let (_folder, split) = blocks(2, "png");
    let run = |copy_paste| take(loader(&split, &settings(Augment { mosaic: 1.0, copy_paste, ..Augment::NONE })), 20);
    let mut pasted = 0;
    for (plain, batch) in run(0.0).iter().zip(&run(1.0)) {
        for target in batch.targets.iter().filter(|target| !plain.targets.contains(target)) {
            let rect = in_pixels(batch, target);
            assert_eq!(target.class, 1, "only polygons are pasted");
            assert!(white_near(batch, target.image, rect, 0.0).unwrap().iou(rect) > 0.8);
            pasted += 1;
        }
    }
    assert!(pasted >= 10, "{pasted}");
}

#[test]
fn mixup_blends_two_mosaics_and_keeps_the_labels_of_both() {
    let (_folder, split) = blocks(4, "png");
    let run = |mixup| take(loader(&split, &settings(Augment { mosaic: 1.0, mixup, ..Augment::NONE })), 1).remove(0);
    let (plain, mixed) = (run(0.0), run(1.0));
    assert!(
        mixed.targets.len() > plain.targets.len() && plain.targets.iter().all(|target| mixed.targets.contains(target))
    );
    let under_white = plain.images.pixels.iter().zip(&mixed.images.pixels).filter(|(before, _)| **before == 255);
    let darkest = *under_white.map(|(_, after)| after).min().unwrap();
    assert!((80..175).contains(&darkest), "white over black gave {darkest}");
}

#[test]
fn each_epoch_has_every_image_once_in_an_order_of_its_own() {
    let (_folder, split) = blocks(10, "png");
    let batches = take(loader(&split, &settings(Augment::NONE)), 6);
    assert_eq!(batches.iter().map(|batch| batch.images.count).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
    let reseeded = take(loader(&split, &LoaderSettings { seed: 1, ..settings(Augment::NONE) }), 3);
    let orders = [&batches[..3], &batches[3..], &reseeded[..]].map(classes);
    assert!(orders.iter().all(|order| order.len() == 10 && BTreeSet::from_iter(order).len() == 10));
    assert_eq!(BTreeSet::from(orders).len(), 3);
}

#[test]
fn workers_caches_and_the_starting_point_change_nothing() {
    let (_folder, split) = blocks(7, "jpg");
    let settings =
        LoaderSettings { multi_scale: 0.5, ..settings(Augment { mixup: 0.5, copy_paste: 0.5, ..Augment::default() }) };
    let unbroken = take(loader(&split, &settings), 6);
    for (workers, cache, epoch, batch) in
        [(1, Cache::Off, 0, 1), (3, Cache::Auto, 0, 0), (5, Cache::Ram, 1, 1), (0, Cache::Disk, 0, 2)]
    {
        let mut source = ImageSource::for_training(&split, SIDE, Pipeline::Yolov5);
        cache.provide(&mut [&mut source], Claims::NONE, QUIET);
        let (resumed, skipped) = (
            Loader::start(source.into(), LoaderSettings { workers, ..settings.clone() }, epoch, batch),
            epoch * 2 + batch,
        );
        assert!(take(resumed, 6 - skipped) == unbroken[skipped..], "{workers} workers, {cache:?}");
    }
}

#[test]
fn the_ranks_parts_join_to_the_batch_of_one_rank_and_none_is_empty() {
    let (_folder, split) = blocks(5, "png");
    let settings = settings(Augment::default());
    let whole = take(loader(&split, &settings), 2);
    let parts = [0, 1, 2].map(|rank| take(loader(&split, &LoaderSettings { rank, ranks: 3, ..settings.clone() }), 2));
    assert!(parts.iter().flat_map(|part| &part[0].images.pixels).eq(&whole[0].images.pixels));
    assert_eq!(parts.iter().flat_map(|part| classes(&part[..1])).collect::<Vec<_>>(), classes(&whole[..1]));
    assert!(parts.iter().all(|part| part[1].images.count == 1) && parts[0][1] == whole[1]);
}

fn shapes(batches: &[Batch]) -> Vec<[usize; 3]> {
    batches.iter().map(|batch| [batch.images.count, batch.images.height, batch.images.width]).collect()
}

#[test]
fn rect_multi_scale_and_quad_set_the_shape_of_a_batch() {
    let (_folder, split) = blocks(9, "png");
    let plain = LoaderSettings { batch_size: 3, ..settings(Augment { mosaic: 1.0, ..Augment::NONE }) };
    let rect = take(loader(&split, &LoaderSettings { rect: true, ..plain.clone() }), 6);
    assert_eq!(shapes(&rect[..3]), [[3, 32, 64], [3, 64, 64], [3, 64, 32]]);
    assert_eq!(classes(&rect), [0, 3, 6, 1, 4, 7, 2, 5, 8].repeat(2));
    let scaled = take(loader(&split, &LoaderSettings { multi_scale: 0.5, ..plain.clone() }), 15);
    assert_eq!(BTreeSet::from_iter(shapes(&scaled)), [[3, 32, 32], [3, 64, 64], [3, 96, 96]].into());
    let quad = take(loader(&split, &LoaderSettings { quad: true, batch_size: 8, ..settings(Augment::NONE) }), 12);
    assert_eq!(shapes(&quad[..2]), [[2, 128, 128], [1, 128, 128]]);
    let first_images = quad.iter().map(|batch| batch.targets.iter().filter(|target| target.image == 0).count());
    assert_eq!(BTreeSet::from_iter(first_images), [1, 4].into());
}

#[test]
fn mosaics_stop_at_the_chosen_epoch() {
    let (_folder, split) = blocks(4, "png");
    let run = |mosaic, mosaic_epochs| {
        take(
            loader(
                &split,
                &LoaderSettings { mosaic_epochs, ..settings(Augment { mosaic, mixup: 1.0, ..Augment::default() }) },
            ),
            2,
        )
    };
    let (closed, always, never) = (run(1.0, 1), run(1.0, 9), run(0.0, 9));
    assert!(closed[0] == always[0] && closed[1] == never[1] && always[1] != never[1]);
}

#[test]
fn image_weights_favour_classes_that_are_learned_poorly() {
    let (_folder, split) = blocks(4, "png");
    let run = |class_ap: Vec<f64>| {
        classes(&take(loader(&split, &LoaderSettings { class_ap: Some(class_ap), ..settings(Augment::NONE) }), 25))
    };
    let drawn = run(vec![1.0, 0.5, 1.0]);
    let counts = [0, 1, 2, 3].map(|class| drawn.iter().filter(|drawn| **drawn == class).count());
    assert!(matches!(counts, [0, 10..=30, 0, 70..=90]), "{counts:?}");
    assert_eq!(BTreeSet::from_iter(run(vec![1.0; 4])).len(), 4);
}

#[test]
fn an_image_that_goes_bad_is_left_out_but_losing_most_of_them_is_an_error() {
    let (_folder, split) = blocks(4, "jpg");
    std::fs::write(&split.samples[2].path, b"\xff\xd8 gone").unwrap();
    let whole = std::fs::read(&split.samples[1].path).unwrap();
    std::fs::write(&split.samples[1].path, &whole[..whole.len() - 20]).unwrap();
    let seen = classes(&take(loader(&split, &settings(Augment::default())), 8));
    assert_eq!(*split.gone_bad.lock().unwrap(), [1, 2].map(|index| split.samples[index].path.clone()).into());
    assert_eq!(BTreeSet::from_iter(seen), [0, 1, 3].into());
    split.samples.iter().for_each(|sample| std::fs::remove_file(&sample.path).unwrap());
    let error = loader(&split, &settings(Augment::NONE)).next_batch().unwrap_err();
    assert!(error.to_string().contains("4 of 4 images can no longer be read"), "{error}");
}

#[test]
fn a_fraction_is_spread_over_the_training_split() {
    let (folder, _) = blocks(8, "png");
    let config = DataConfig::parse("train: .\nval: .\nnc: 8", "data.yaml".into(), folder.path()).unwrap();
    let options = ScanOptions { fraction: 0.25, ..ScanOptions::default() };
    let dataset = Dataset::load(&config, &[Task::Train, Task::Val], &options, QUIET).unwrap();
    assert_eq!(dataset.split(Task::Train).class_counts(8), [1, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(dataset.split(Task::Val).samples.len(), 8);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn validation_batches_of_coco128_have_the_reference_shapes() {
    let data = crate::support::shared("datasets/coco128/data.yaml");
    let dataset =
        Dataset::load(&DataConfig::open(&data).unwrap(), &[Task::Val], &ScanOptions::default(), QUIET).unwrap();
    let split = dataset.split(Task::Val);
    assert_eq!((split.samples.len(), split.boxes(), split.backgrounds()), (128, 929, 2));
    let set = ValSet::new(ImageSource::for_validation(split, 640, Pipeline::Yolov5), 32, 32);
    let sizes: Vec<_> = set.batches.iter().map(|batch| batch.size).collect();
    assert_eq!(sizes, [(672, 448), (672, 512), (672, 672), (608, 672)].map(|(width, height)| Size::new(width, height)));
}

/// Runs that are resumed or repeated rely on this. The images need no resizing, which is not ours.
#[test]
fn a_seed_gives_the_batches_that_it_always_gave() {
    let (folder, _) = blocks(6, "png");
    for index in 0..6 {
        let (width, height) = [(64, 24), (64, 64), (32, 64)][index as usize % 3];
        let colour = |x: u32, y: u32| Rgb([x * 37 + y * 11, x * y + index * 50, x * 5 + y * 91].map(|it| it as u8));
        RgbImage::from_fn(width, height, colour).save(folder.path().join(format!("{index:02}.png"))).unwrap();
    }
    let config = DataConfig::parse("train: .\nnc: 6", "data.yaml".into(), folder.path()).unwrap();
    let dataset = Dataset::load(&config, &[Task::Train], &ScanOptions::default(), QUIET).unwrap();
    let mixed = Augment { mosaic: 0.7, mixup: 0.5, copy_paste: 0.5, flipud: 0.5, scale: 0.9, ..Augment::default() };
    let digests = [Augment::default(), mixed, Augment { degrees: 20.0, perspective: 0.001, ..mixed }].map(|augment| {
        let mut digest = xxhash_rust::xxh3::Xxh3::new();
        for batch in take(loader(dataset.split(Task::Train), &settings(augment)), 8) {
            digest.update(&batch.images.pixels);
            batch.targets.iter().for_each(|target| digest.update(bytemuck::bytes_of(&target.xywh)));
        }
        digest.digest()
    });
    assert_eq!(digests, [17112655468581000462, 7675950369657106675, 11541927915868180]);
}
