//! Engines with injected faults against the check.

use std::cell::Cell;

use super::trial::Outcome;
use super::*;
use crate::model;
use crate::types::spec::ModelSpec;
use crate::types::weights::Weights;

const MATRIX: gpu::Path = gpu::Path { mixed: true, matrix: true };
const PLAIN: gpu::Path = gpu::Path { mixed: false, matrix: false };

fn tiny() -> Graph {
    let spec = ModelSpec { nc: 3, width_multiple: 0.5, ..model::load_spec(Path::new("tiny")).unwrap() };
    model::graph(&spec, "tiny").unwrap()
}

/// As if the convolution of layer 4 skipped the last tap of its filters.
fn dropped_tap(trial: &Trial) -> Result<Box<dyn Engine>> {
    let mut state = trial.state.clone();
    state.model.get_mut("model.4.conv.weight").unwrap().values.chunks_mut(9).for_each(|filter| filter[8] = 0.0);
    crate::train::cpu::engine(trial.graph, &state, &trial.settings)
}

#[test]
fn a_wrong_path_gives_way_to_the_next_and_only_passes_are_remembered() {
    let (graph, folder) = (tiny(), tempfile::tempdir().unwrap());
    let starts = Cell::new(0);
    let check = |device: &str| {
        let start = |path: gpu::Path, trial: &Trial| {
            starts.set(starts.get() + 1);
            if path.mixed { dropped_tap(trial) } else { trial.cpu_engine() }
        };
        let memory = Memory { folder: folder.path(), device };
        assert_eq!(first_passing(&[MATRIX, PLAIN], &graph, &memory, &start).unwrap(), Some(PLAIN));
        starts.take()
    };
    assert_eq!([check("driver 1"), check("driver 1"), check("driver 2")], [2, 1, 2]);
}

#[test]
fn a_device_whose_every_path_is_wrong_or_crashes_is_refused() {
    let (graph, folder) = (tiny(), tempfile::tempdir().unwrap());
    let start =
        |path: gpu::Path, trial: &Trial| if path.mixed { panic!("a driver's fault") } else { dropped_tap(trial) };
    let memory = Memory { folder: folder.path(), device: "" };
    assert_eq!(first_passing(&[MATRIX, PLAIN], &graph, &memory, &start).unwrap(), None);
}

#[test]
fn a_fault_in_any_one_result_fails_even_the_tolerances_of_mixed_precision() {
    let graph = tiny();
    let trial = Trial::new(&graph);
    let expected = trial.run(&mut *trial.cpu_engine().unwrap()).unwrap();
    fn values<'a>(part: &'a mut Weights, name: &str) -> &'a mut Vec<f32> {
        &mut part.get_mut(name).unwrap().values
    }
    type Fault<'a> = &'a dyn Fn(&mut Outcome);
    let faults: [(&str, Fault); 6] = [
        ("the losses", &|it| it.losses.iter_mut().for_each(|loss| *loss *= 1.1)),
        ("model.0.conv.weight", &|it| {
            values(&mut it.gradients, "model.0.conv.weight").iter_mut().for_each(|g| *g /= 2.0)
        }),
        ("model.13.cv2.conv.weight", &|it| values(&mut it.gradients, "model.13.cv2.conv.weight").rotate_left(1)),
        ("model.14.m.2.bias", &|it| values(&mut it.gradients, "model.14.m.2.bias")[0] = f32::NAN),
        ("model.1.bn.running_var", &|it| values(&mut it.model, "model.1.bn.running_var").reverse()),
        ("EMA", &|it| it.ema = trial.state.ema.clone()),
    ];
    for (culprit, inject) in faults {
        let mut found = expected.clone();
        inject(&mut found);
        let verdict = trial.compare(&expected, &found, true);
        assert!(!verdict.passed() && verdict.what.contains(culprit), "{culprit}: {verdict}");
    }
}

#[test]
fn a_lost_device_ends_the_check_and_names_the_safer_flags() {
    let (graph, folder) = (tiny(), tempfile::tempdir().unwrap());
    let start = |_, _: &Trial| Err(Error::new(ErrorKind::DeviceLost, "reset"));
    let memory = Memory { folder: folder.path(), device: "" };
    let error = first_passing(&[MATRIX, PLAIN], &graph, &memory, &start).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert!(error.to_string().contains("--no-amp"), "{error}");
}
