//! Checks that need the plan's insides.

use std::collections::{BTreeMap, BTreeSet};

use super::compile::{Output, Phase, Plan, Step};
use super::kernel::check::ODD;
use super::kernel::view::Grid;
use super::ops::conv::check::ConvCase;
use super::program::Program;
use super::runtime::Format;
use super::tiling::{Filter, Pass, Shape, Tile, Tiles};
use super::*;
use crate::device::{Kind, Profile};
use crate::net::builder::{Builder, Name};
use crate::net::chains::Fusions;
use crate::net::engine::EngineSettings;
use crate::net::graph::{Graph, Window};

/// Compares each product that training these graphs runs, with its tile, on every path. Returns how many there were.
pub fn check_convolutions<L: Loss + ?Sized>(gpu: &Gpu, graphs: &[(Graph, EngineSettings<L>)]) -> usize {
    // Software rendering would take an hour over the widest layers on more pixels.
    let grid = if gpu.description.kind == Kind::Software { Grid { batch: 1, height: 3, width: 5 } } else { ODD };
    let opened: Vec<_> =
        paths(&gpu.profile, true, true).into_iter().map(|path| Kernels::by_rule(gpu, path).unwrap()).collect();
    let mut filters = BTreeMap::<_, BTreeSet<_>>::new();
    for (index, Kernels { tiles, .. }) in opened.iter().enumerate() {
        for program in graphs.iter().map(|(graph, settings)| Program::training(graph, tiles.clone(), settings)) {
            for shape in program.steps.iter().filter_map(|step| step.product) {
                filters.entry(shape.filter).or_default().insert((index, shape.pass, tiles.of(shape)));
            }
        }
    }
    for (&filter, products) in &filters {
        let case = ConvCase::new(filter, grid);
        for &(index, pass, tile) in products {
            let difference = case.difference(&opened[index].queue, pass, tile).unwrap();
            assert!(difference.passed(), "{:?} {filter:?} {pass:?} {tile}: {difference:?}", opened[index].queue.format);
        }
    }
    filters.values().map(BTreeSet::len).sum()
}

/// Gives each output a gradient of zeros.
struct NoLoss;

impl Loss for NoLoss {
    fn plan(&self, plan: &mut Plan, outputs: &[Output]) {
        outputs.iter().for_each(|&output| _ = loss::gradient(plan, output, true));
    }
}

#[test]
fn frozen_layers_have_no_backward_steps_and_free_their_memory() {
    let (mut net, mut x) = (Builder::new(Fusions::ALL), 0);
    for layer in 0..8 {
        net.layer = layer;
        x = net.conv(&Name::layer(layer), x, 8 * (layer + 1), Window::new(3, 1)).unwrap();
        x = net.norm(&Name::layer(layer).child("bn"), x, false).unwrap();
    }
    net.graph.outputs.push(x);
    let [whole, frozen] = [0, 6].map(|count| {
        let settings = EngineSettings { frozen: (0..count).collect(), ..EngineSettings::new(NoLoss.into()) };
        Program::training::<NoLoss>(
            &net.graph,
            Tiles::by_rule(Format::Half, crate::device::profile::examples()[0].1),
            &settings,
        )
    });
    let first_layer = |program: &Program, pass: Pass| {
        let products = program.steps.iter().filter_map(|step| step.product).filter(|shape| shape.pass == pass);
        products.map(|shape| shape.filter.outputs / 8 - 1).min()
    };
    for (pass, expected) in [(Pass::WeightGradient, [0, 6]), (Pass::DataGradient, [1, 7])] {
        assert_eq!([first_layer(&whole, pass), first_layer(&frozen, pass)], expected.map(Some));
    }
    let bytes =
        |program: &Program| program.working_bytes(Grid { batch: 16, height: 640, width: 640 }, 0).iter().sum::<usize>();
    assert!(bytes(&frozen) < bytes(&whole) * 3 / 4);
}

#[test]
fn passes_are_left_to_convolutions_as_far_as_the_device_can_afford_the_repeats() {
    // The elementwise passes forward and backward, over convolutions whose inputs are loaded 2 times, and then 18.
    let passes = |fusions, repeats| {
        let (mut net, mut x) = (Builder::new(fusions), 0);
        for (layer, kernel) in [1, 1, 3].into_iter().enumerate() {
            x = net.conv(&Name::layer(layer), x, 64, Window::new(kernel, 1)).unwrap();
            x = net.norm(&Name::layer(layer).child("bn"), x, false).unwrap();
        }
        net.graph.outputs.push(x);
        let profile = Profile { repeats: Some(repeats), ..crate::device::profile::examples()[0].1 };
        let tiles = Tiles::by_rule(Format::offered(&profile)[0], profile);
        let steps = Program::training::<NoLoss>(&net.graph, tiles, &EngineSettings::new(NoLoss.into())).steps;
        let is_pass = |step: &&Step| step.places.len() > 1 && step.places.iter().all(|place| place.columns == 64);
        [Phase::NormForward, Phase::NormBackward]
            .map(|phase| steps.iter().filter(is_pass).filter(|it| it.phase == phase).count())
    };
    assert_eq!(
        [0, 2, 3, 17, 18, 23].map(|repeats| passes(Fusions::ALL, repeats)),
        [[3, 3], [2, 2], [2, 1], [2, 1], [1, 1], [1, 0]]
    );
    let without = |name| passes(Fusions::without(name).unwrap(), 23);
    assert_eq!(["activations", "gradients"].map(without), [[3, 0], [1, 3]]);
}

#[test]
fn saved_tiles_come_back_but_a_damaged_file_or_an_unknown_tile_leaves_the_rule() {
    let folder = tempfile::tempdir().unwrap();
    let (file, rule) =
        (folder.path().join("new/tiles.json"), Tiles::by_rule(Format::Single, crate::device::profile::examples()[0].1));
    let filter = Filter { inputs: 64, outputs: 64, kernel: 3, stride: 1, pad: 1 };
    let shape = Shape { pass: Pass::Forward, filter, stride: 8 };
    let other = rule.candidates(shape.pass).into_iter().find(|&tile| tile != rule.of(shape)).unwrap();
    for (saved, expected) in [(other, other), (Tile { m: 0, ..other }, rule.of(shape))] {
        let mut tiles = rule.clone();
        tiles.saved.insert(shape, saved);
        tiles.save(&file).unwrap();
        assert_eq!(rule.clone().with(&[], &Tiles::load(&file)).of(shape), expected);
    }
    std::fs::write(&file, "[[{").unwrap();
    assert_eq!(rule.clone().with(&[], &Tiles::load(&file)).of(shape), rule.of(shape));
}
