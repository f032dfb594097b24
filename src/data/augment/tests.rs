//! What the pipelines do differently, and the augmentations that paint over a sample.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::canvas::Canvas;
use super::layout::{Member, ring};
use super::scene::Object;
use super::warp::Warp;
use super::*;
use crate::data::source::Picture;
use crate::data::tests::{blocks, classes, in_pixels, loader, settings, take, white_near};
use crate::data::{Loader, LoaderSettings, Split, ValSet};
use crate::geometry::Input;
use crate::net::batch::Batch;

const PIPELINES: [Pipeline; 3] = [Pipeline::Yolov5, Pipeline::Yolov7, Pipeline::Ultralytics];

fn batches(split: &Arc<Split>, augment: Augment, count: usize) -> Vec<Batch> {
    take(loader(split, &settings(augment)), count)
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn nine_images_lie_as_in_the_reference() {
    let facts = std::fs::read(crate::support::shared("reference/yolov7/facts.json")).unwrap();
    let facts = &serde_json::from_slice::<serde_json::Value>(&facts).unwrap()["mosaic9"];
    fn read<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> T {
        T::deserialize(value).unwrap()
    }
    let sizes = read::<[[usize; 2]; 9]>(&facts["sizes_wh"]).map(|[width, height]| Size::new(width, height));
    let corners = ring(sizes, read::<[isize; 2]>(&facts["crop_xy"]).map(|crop| 64 - crop));
    let images: Vec<_> = (0..9).map(|index| vec![index as u8; sizes[index].area() * 3]).collect();
    let mut canvas = Canvas::new(Size::square(128));
    for (sample, expected) in read::<[[f32; 4]; 9]>(&facts["boxes_xyxy"]).into_iter().enumerate() {
        let (size, corner) = (sizes[sample], corners[sample]);
        assert_eq!(Member { sample, size, corner }.rect().clipped(128.0, 128.0).corners(), expected);
        canvas.place(Picture::new(size, &images[sample]), corner);
    }
    let (mut seen, mut row) = ([0; 256], [[0; 3]; 128]);
    for y in 0..128 {
        canvas.row(y, 0, &mut row);
        row.iter().for_each(|colour| seen[usize::from(colour[0])] += 1);
    }
    assert_eq!(seen[..9], read::<[usize; 9]>(&facts["visible_pixels"]));
    assert_eq!(seen[114], read::<usize>(&facts["grey_pixels"]));
}

#[test]
fn one_mosaic_in_five_has_nine_images_only_where_the_pipeline_says_so() {
    let (_folder, split) = blocks(3, "png");
    for (pipeline, expected) in PIPELINES.into_iter().zip([0..1, 25..55, 0..1]) {
        let (source, augment) =
            (ImageSource::for_training(&split, 16, pipeline), Augment { pipeline, ..Augment::NONE });
        let (rules, rng) = (pipeline.rules(), random(0, Stream::Sample, 0, 0));
        let reader = &mut Reader::default();
        let mut stage = Stage { source: &source, augment: &augment, rules, frame: Size::square(16), reader, rng };
        let layouts: Vec<_> = (0..200).map(|_| stage.layout(2)).collect();
        let nines = layouts.iter().filter(|members| members.len() == 9).count();
        assert!(expected.contains(&nines), "{pipeline:?}: {nines}");
        assert_eq!(layouts.iter().all(|members| members[0].sample == 2), pipeline != Pipeline::Yolov5);
    }
}

#[test]
fn one_pipeline_enlarges_a_tenth_more_and_drops_thinner_boxes() {
    let (rng, frame) = (&mut random(0, Stream::Sample, 0, 0), Size::square(1000));
    for (pipeline, most) in PIPELINES.into_iter().zip([150, 160, 150]) {
        let mut width = |scale, rect: Rect<Input>| {
            Warp::draw(frame, frame, &Augment { pipeline, scale, ..Augment::NONE }, rng)
                .label(rect, &[])
                .map(Rect::width)
        };
        let widths = [(); 1000].map(|()| width(0.5, Rect::new(450.0, 450.0, 550.0, 550.0)).unwrap().round() as u32);
        assert_eq!([widths.iter().min(), widths.iter().max()], [Some(&50), Some(&most)], "{pipeline:?}");
        assert_eq!(width(0.0, Rect::new(300.0, 500.0, 600.0, 510.0)).is_none(), pipeline == Pipeline::Yolov7);
    }
}

#[test]
fn boxes_stay_on_their_objects_in_every_pipeline() {
    let (_folder, split) = blocks(7, "png");
    // An image of a nine may cover an object whose label stays, so those are left to the reference.
    for (pipeline, mosaic) in [(Pipeline::Yolov7, 0.0), (Pipeline::Ultralytics, 0.0), (Pipeline::Ultralytics, 1.0)] {
        let augment =
            Augment { pipeline, mosaic, scale: 0.5, translate: 0.1, fliplr: 0.5, flipud: 0.5, ..Augment::NONE };
        let batches = batches(&split, augment, 8);
        assert!(classes(&batches).len() >= 12);
        for (batch, target) in batches.iter().flat_map(|batch| batch.targets.iter().map(move |it| (batch, it))) {
            let rect = in_pixels(batch, target);
            let seen = white_near(batch, target.image, rect, 3.0).unwrap();
            let close = seen.corners().iter().zip(rect.corners()).all(|(a, b)| (a - b).abs() <= 1.5);
            assert!(close, "{pipeline:?}: the object is at {seen:?}, its box at {rect:?}");
        }
    }
}

#[test]
fn only_one_pipeline_mixes_single_images_and_it_stops_with_the_mosaics() {
    let (_folder, split) = blocks(4, "png");
    for pipeline in PIPELINES {
        let settings =
            LoaderSettings { mosaic_epochs: 1, ..settings(Augment { pipeline, mixup: 1.0, ..Augment::NONE }) };
        let counts: Vec<_> = take(loader(&split, &settings), 2).iter().map(|batch| batch.targets.len()).collect();
        assert_eq!(counts, [if pipeline == Pipeline::Ultralytics { 8 } else { 4 }, 4], "{pipeline:?}");
    }
}

#[test]
fn copy_paste_can_take_the_copies_that_hide_least() {
    let object = |class, [x1, y1, x2, y2]: [f32; 4], outlined: bool| {
        let outline = if outlined { vec![[x1, y1], [x2, y1], [x2, y2]] } else { Vec::new() };
        Object { class, rect: Rect::new(x1, y1, x2, y2), outline }
    };
    for (share, expected) in [(1.0, &[1, 2, 0][..]), (0.5, &[1, 2]), (0.3, &[1]), (0.0, &[])] {
        // The copies would hide 20%, none, 10% and 50% of the plain box opposite.
        let rows = [2.0, 0.0, 1.0, 5.0].into_iter().zip(0..).flat_map(|(overlap, class)| {
            let [y1, y2] = [20.0 * class as f32, 20.0 * class as f32 + 10.0];
            [object(class, [10.0, y1, 20.0, y2], true), object(9, [70.0 + overlap, y1, 80.0 + overlap, y2], false)]
        });
        let mut objects: Vec<_> = rows.collect();
        copy_paste::least_hiding(&mut Canvas::new(Size::square(100)), &mut objects, share);
        assert_eq!(objects[8..].iter().map(|copy| copy.class).collect::<Vec<_>>(), expected);
    }
}

/// Checks that what `added` paints comes with labels on white objects, and returns the classes of those labels.
fn painted(split: &Arc<Split>, side: usize, added: Augment, count: usize) -> Vec<u32> {
    let run = |augment: Augment| {
        let settings = LoaderSettings { multi_scale: 0.5, ..settings(Augment { fliplr: 0.5, flipud: 0.5, ..augment }) };
        take(Loader::start(ImageSource::for_training(split, side, augment.pipeline).into(), settings, 0, 0), count)
    };
    let mut classes = Vec::new();
    for (plain, batch) in run(Augment { cutmix: 0.0, paste_in: 0.0, ..added }).iter().zip(&run(added)) {
        assert!(plain.targets.iter().all(|target| batch.targets.contains(target)));
        let new: Vec<_> = batch.targets.iter().filter(|target| !plain.targets.contains(target)).collect();
        assert_eq!(new.is_empty(), batch.images == plain.images);
        for target in new {
            let rect = in_pixels(batch, target);
            let seen = white_near(batch, target.image, rect, 0.5).unwrap();
            assert!(seen.corners().iter().zip(rect.corners()).all(|(a, b)| (a - b).abs() <= 2.0), "{seen:?} {rect:?}");
            classes.push(target.class);
        }
    }
    classes
}

#[test]
fn cutmix_brings_objects_of_a_second_sample_with_their_labels() {
    let (_folder, split) = blocks(4, "png");
    let augment = Augment { pipeline: Pipeline::Ultralytics, cutmix: 1.0, translate: 0.3, ..Augment::NONE };
    let classes = painted(&split, 64, augment, 20);
    assert!(classes.len() >= 5, "{classes:?}");
}

#[test]
fn paste_in_brings_outlined_objects_and_does_nothing_with_boxes_alone() {
    let augment = Augment { pipeline: Pipeline::Yolov7, paste_in: 1.0, ..Augment::NONE };
    let ((_folder, split), (_other, boxes)) = (blocks(4, "png"), blocks(1, "png"));
    let classes = painted(&split, 128, augment, 4);
    assert!(classes.len() >= 10 && BTreeSet::from_iter(classes) == [1, 3].into());
    assert!(painted(&boxes, 128, augment, 1).is_empty());
}

#[test]
fn bgr_swaps_red_and_blue() {
    let (_folder, split) = blocks(1, "png");
    image::RgbImage::from_pixel(64, 24, image::Rgb([10, 20, 30])).save(&split.samples[0].path).unwrap();
    for (bgr, expected) in [(0.0, [10, 20, 30]), (1.0, [30, 20, 10])] {
        let batch = batches(&split, Augment { bgr, ..Augment::NONE }, 1).remove(0);
        let colours = BTreeSet::from_iter(batch.images.pixels.as_chunks().0.iter().copied());
        assert_eq!(colours, [expected, [114; 3]].into());
    }
}

#[test]
fn validation_rounds_sizes_and_shifts_labels_by_its_pipeline() {
    let (_folder, split) = blocks(1, "png");
    // 64x24 pixels become 54x20.25, in an input of 96x64.
    for (pipeline, height, top) in [(Pipeline::Yolov5, 20, 22.0), (Pipeline::Ultralytics, 21, 21.0)] {
        let set = ValSet::new(ImageSource::for_validation(&split, 54, pipeline), 1, 32);
        let image = set.load(0, set.batches[0].size).unwrap();
        assert_eq!((image.letterbox.resized, image.letterbox.input), (Size::new(54, height), Size::new(96, 64)));
        assert_eq!(image.labels[0].rect.y1, top + 0.375 * height as f32);
        let first_row = image.pixels.chunks(96 * 3).position(|row| row.iter().any(|&byte| byte != 114));
        assert_eq!(first_row, Some(top as usize));
        if pipeline == Pipeline::Ultralytics {
            assert!(image.letterbox.to_original(image.labels[0].rect).iou(Rect::new(16.0, 9.0, 40.0, 18.0)) > 0.9999);
        }
    }
}
