//! Validation of the generated shapes by a stand-in network whose output follows from its input.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::data::{DataConfig, Dataset, ImageSource, Pipeline, ScanOptions, Task, write_shapes};
use crate::error::{Error, ErrorKind};
use crate::families::{Architecture, LossOptions};
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::graph::Graph;
use crate::net::params::fresh_weights;
use crate::net::weights::Weights;

const IMAGES: usize = 11;

struct StandIn {
    graph: Graph,
    batches: bool,
    calls: Arc<AtomicUsize>,
    fails: bool,
}

impl Forward for StandIn {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        self.calls.fetch_add(1, Relaxed);
        assert!(self.batches || images.count == 1);
        if self.fails {
            return Err(Error::new(ErrorKind::DeviceLost, "lost"));
        }
        let level = |pixels: &[u8], stride: usize| {
            let (height, width) = (images.height / stride, images.width / stride);
            let logit = |at: usize| f32::from(pixels[at * 7919 % pixels.len()].wrapping_mul(37)) / 100.0 - 1.5;
            let values = (0..height * width * self.graph.nodes[self.graph.outputs[0]].channels).map(logit).collect();
            Logits { height, width, values }
        };
        let image = |pixels| self.graph.strides().into_iter().map(|stride| level(pixels, stride)).collect();
        Ok(images.pixels.chunks(images.height * images.width * 3).map(image).collect())
    }

    fn wants_batches(&self) -> bool {
        self.batches
    }
}

struct Bench {
    _folder: tempfile::TempDir,
    names: Vec<String>,
    set: ValSet,
    model: Architecture,
    weights: Weights,
    settings: Settings,
    calls: Arc<AtomicUsize>,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = DataConfig::open(&write_shapes(folder.path(), 1, IMAGES, 64).unwrap()).unwrap();
        let dataset = Dataset::load(&config, &[Task::Val], &ScanOptions::default(), &|_, _, _| ()).unwrap();
        let source = ImageSource::for_validation(dataset.split(Task::Val), 64, Pipeline::Yolov5);
        let model = Architecture::named("yolov5n", |spec| {
            (spec.nc, spec.width_multiple, spec.depth_multiple) = (dataset.names.len(), 0.01, 0.01);
        });
        let weights = fresh_weights(&model.graph, 0);
        let loss = model.loss(&LossOptions { image_size: 64, ..LossOptions::default() }, &weights);
        let settings = Settings { loss: Some(loss), threads: 1, conf_thres: 0.2, ..Settings::default() };
        let (names, set) = (dataset.names, ValSet::new(source, 4, 32));
        Self { _folder: folder, names, set, model, weights, settings, calls: Arc::default() }
    }

    fn model(&self, batches: bool, fails: bool) -> Model {
        let forward = StandIn { graph: self.model.graph.clone(), batches, calls: self.calls.clone(), fails };
        Model::new(Box::new(forward), &self.model, &self.weights)
    }

    fn job<'a>(&'a self, model: &'a Model) -> Job<'a> {
        Job { model, set: &self.set, names: &self.names, settings: &self.settings }
    }

    /// The results, without the times, of shards that each travel as bytes.
    fn results(&self, batches: bool, ranks: usize) -> Validation {
        let model = self.model(batches, false);
        let part = |rank| self.job(&model).run(Shard { rank, ranks }, &AtomicBool::new(false), &|_, _| ()).unwrap();
        let parts = (0..ranks).rev().map(|rank| Findings::from_bytes(&part(rank).to_bytes()).unwrap());
        Validation { speed: Default::default(), ..self.job(&model).summarize(&Findings::merge(parts.collect())) }
    }
}

#[test]
fn results_do_not_depend_on_threads_ranks_or_batching() {
    let mut bench = Bench::new();
    let alone = bench.results(false, 1);
    assert!(alone.images == IMAGES && alone.metrics.map50 > 0.0 && alone.losses.iter().all(|&loss| loss > 0.0));
    bench.settings.threads = 3;
    for (batches, ranks) in [(false, 1), (true, 1), (true, 2), (false, IMAGES + 2)] {
        assert!(bench.results(batches, ranks) == alone, "batches {batches}, {ranks} ranks");
    }
}

#[test]
fn losses_are_means_over_whole_batches() {
    let bench = Bench::new();
    let (model, criterion) = (bench.model(false, false), bench.settings.loss.as_ref().unwrap());
    let mut expected = [0.0; 3];
    for batch in &bench.set.batches {
        let mut sums = Sums::default();
        for image in batch.samples.iter().map(|&sample| bench.set.load(sample, batch.size).unwrap()) {
            let images =
                Images { count: 1, height: batch.size.height, width: batch.size.width, pixels: image.pixels.clone() };
            sums += &criterion
                .image_sums(model.run(&images, false, None).unwrap()[0].logits().unwrap(), &image.targets(0))
                .unwrap();
        }
        expected = std::array::from_fn(|term| expected[term] + sums.losses()[term] / 3.0);
    }
    let losses = bench.results(false, 1).losses;
    assert!(losses.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{losses:?}, {expected:?}");
}

#[test]
fn a_cancelled_validation_takes_no_further_image() {
    let bench = Bench::new();
    let cancel = AtomicBool::new(false);
    let end =
        bench.job(&bench.model(false, false)).run(Shard::ALL, &cancel, &|done, _| cancel.store(done == 2, Relaxed));
    assert_eq!((end.err().unwrap().kind(), bench.calls.load(Relaxed)), (ErrorKind::Interrupted, 2));
}

#[test]
fn a_failing_device_ends_the_validation_with_its_error() {
    let bench = Bench::new();
    let end = bench.job(&bench.model(true, true)).run(Shard::ALL, &AtomicBool::new(false), &|_, _| ());
    assert_eq!(end.err().unwrap().kind(), ErrorKind::DeviceLost);
}

#[test]
fn an_image_that_went_bad_is_left_out() {
    let bench = Bench::new();
    std::fs::write(&bench.set.source.split.samples[5].path, b"gone").unwrap();
    assert_eq!([bench.results(false, 1).images, bench.results(true, 1).images], [IMAGES - 1; 2]);
    assert!(bench.results(false, 1).cautions[0].starts_with("1 of 11 validation images could not be read"));
}

#[test]
fn a_split_of_which_most_is_gone_has_no_figures() {
    let bench = Bench::new();
    let model = bench.model(false, false);
    for (index, sample) in bench.set.source.split.samples.iter().enumerate() {
        std::fs::remove_file(&sample.path).unwrap();
        let findings = bench.job(&model).run(Shard::ALL, &AtomicBool::new(false), &|_, _| ()).unwrap();
        assert_eq!(bench.job(&model).check(&findings).is_ok(), index < IMAGES / 2);
    }
}

#[test]
fn a_cap_is_named_only_if_it_bites() {
    let mut bench = Bench::new();
    bench.settings.max_det = 1;
    assert!(bench.results(false, 2).cautions[0].starts_with("--max-det 1 cuts off detections in 11 of 11 images"));
    bench.settings.max_det = 10_000;
    assert_eq!(bench.results(false, 1).cautions, [""; 0]);
}

#[test]
fn the_gallery_shows_the_first_batches_and_the_worst_images_first() {
    let bench = Bench::new();
    let model = bench.model(false, false);
    let findings = bench.job(&model).run(Shard::ALL, &AtomicBool::new(false), &|_, _| ()).unwrap();
    let (_, rehearsed) = bench.job(&model).rehearse(&[]).unwrap();
    let gallery = gallery::gather(&bench.set, Rules::Yolov5, &findings, &rehearsed, 0.5);
    assert_eq!(gallery.batches.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 3]);
    let faults = |marks: &[crate::metrics::results::Mark]| marks.iter().filter(|mark| !mark.matched).count();
    let misses: Vec<usize> = gallery.misses.iter().map(|picture| faults(&picture.labels)).collect();
    let alarms: Vec<usize> = gallery.false_alarms.iter().map(|picture| faults(&picture.detections)).collect();
    for counts in [misses, alarms] {
        assert!(counts.is_sorted_by(|a, b| a >= b) && counts.last().is_some_and(|&least| least > 0), "{counts:?}");
    }
    let picture = &gallery.batches[0][0];
    let sample = bench.set.source.split.samples.iter().find(|sample| sample.path == picture.path).unwrap();
    assert_eq!(picture.pixels.len(), picture.width * picture.height * 3);
    assert!((picture.labels[0].xyxy[2] / picture.width as f32 - sample.labels[0].rect.x2).abs() < 1e-3);
}
