//! Checks that need the plan's insides.

use std::collections::{BTreeMap, BTreeSet};

use super::steps::Step;
use super::*;
use crate::device::Kind;
use crate::kernels::check::ConvCase;

/// Compares each product that training these graphs runs, with its tile, on every path. Returns how many there were.
pub fn check_convolutions(gpu: &Gpu, graphs: &[Graph]) -> usize {
    // Software rendering would take an hour over the widest layers on more pixels.
    let grid =
        if gpu.description.kind == Kind::Software { Grid { batch: 1, height: 3, width: 5 } } else { ConvCase::ODD };
    let opened: Vec<_> =
        paths(&gpu.profile, true, true).into_iter().map(|path| Kernels::by_rule(gpu, path).unwrap()).collect();
    let mut filters = BTreeMap::<_, BTreeSet<_>>::new();
    for (index, Kernels { tiles, .. }) in opened.iter().enumerate() {
        for program in graphs.iter().map(|graph| Program::new(graph, tiles.clone(), Some(&[]))) {
            for shape in program.plan.steps.iter().filter_map(|step| step.product()).map(|it| program.shape(it.0, it.1))
            {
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

#[test]
fn frozen_layers_have_no_backward_steps_and_free_their_memory() {
    let graph = crate::model::graph(&crate::model::load_spec("yolov5n".as_ref()).unwrap(), "yolov5n").unwrap();
    let program = |frozen: &[usize]| {
        Program::new(&graph, Tiles::by_rule(Format::Half, crate::device::profile::examples()[0].1), Some(frozen))
    };
    let (whole, frozen) = (program(&[]), program(&Vec::from_iter(0..10)));
    let first_layer = |program: &Program| {
        let backward = program.plan.steps.iter().filter_map(|step| match *step {
            Step::GradientSums { unit, .. } | Step::WeightGradient { unit, .. } | Step::DataGradient { unit, .. } => {
                Some(unit)
            }
            _ => None,
        });
        backward.map(|unit| graph.nodes[program.layout.units[unit].parts[0].node].layer).min()
    };
    assert_eq!([first_layer(&whole), first_layer(&frozen)], [Some(0), Some(10)]);
    let images = Grid { batch: 16, height: 640, width: 640 };
    let bytes = |program: &Program| program.plan.slots.largest.iter().map(|it| it.size(images)).sum::<usize>();
    assert!(bytes(&frozen) < bytes(&whole) * 3 / 4);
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
