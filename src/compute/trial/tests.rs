//! Engines with injected faults against the check.

use super::*;
use crate::net::engine::Optimizer;

fn tiny() -> Architecture {
    Architecture::named("tiny", |spec| (spec.nc, spec.width_multiple) = (3, 0.5))
}

#[test]
fn the_check_finds_a_dropped_tap_a_wrong_optimiser_and_a_missed_overflow() {
    let model = tiny();
    let trial = Trial::new(&model);
    type Fault = fn(&mut State, &mut Settings);
    let check = |mixed: bool, fault: Fault| {
        let start = |state: &State, settings: &Settings| {
            let (mut state, mut settings) = (state.clone(), settings.clone());
            fault(&mut state, &mut settings);
            crate::tensor::cpu_engine(&model.graph, &state, &settings)
        };
        let (verdict, _) = trial.check_engine(&start, mixed, &[Optimizer::AdamW]).unwrap();
        (!verdict.passed()).then_some(verdict.what)
    };
    assert_eq!(check(false, |_, _| ()), None);
    let drop_tap: Fault = |state, _| {
        state.model.get_mut("model.4.conv.weight").unwrap().values.chunks_mut(9).for_each(|filter| filter[8] = 0.0)
    };
    assert!(check(false, drop_tap).is_some());
    let couple_decay: Fault = |_, settings| {
        settings.optimizer = if settings.optimizer == Optimizer::AdamW { Optimizer::Adam } else { settings.optimizer }
    };
    assert!(check(false, couple_decay).unwrap().contains("AdamW's update"));
    // The CPU engine has no loss scale, so to the check it is a GPU that misses the overflow.
    assert!(check(true, |_, _| ()).unwrap().contains("overflow"));
}

#[test]
fn a_fault_in_any_one_result_fails_even_the_tolerances_of_mixed_precision() {
    let model = tiny();
    let trial = Trial::new(&model);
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
