//! Our own format.

use super::super::message_pack::Value;
use super::*;

#[test]
fn a_saved_checkpoint_loads_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("last.mpk");
    let mut other_ema = resumable();
    other_ema.training.as_mut().unwrap().state.ema = weights(5.0);
    for checkpoint in [finished(), other_ema, resumable()] {
        checkpoint.save(&path).unwrap();
        assert_eq!(load(&path).unwrap(), checkpoint);
    }
    assert_eq!(load_for_transfer(&path).unwrap(), Checkpoint { weights: weights(2.0), ..finished() });
}

/// The fixture is never written again: it stands for the files that users hold.
#[test]
fn a_file_of_format_version_1_still_opens() {
    let found = decode(include_bytes!("version1.mpk"), Prefer::Ema, "version1.mpk").unwrap();
    assert_eq!(found, resumable());
}

#[test]
fn the_layout_is_burns_named_record() {
    let bytes = encode(&finished());
    let root = Value::parse(&bytes).unwrap();
    assert_eq!(root.get("metadata").unwrap().field::<String>("settings").unwrap(), "FullPrecisionSettings");
    assert!(matches!(root.get("_b"), Some(Value::Array(items)) if items.is_empty()));
    let Some(Value::Array(layers)) = root.get("item").unwrap().get("model") else { panic!("layers are no array") };
    assert!(layers[1].is_nil());
    assert_eq!(layers[0].to_json()["conv"].get("bias"), Some(&serde_json::Value::Null));
    let gamma = layers[0].get("bn").unwrap().get("gamma").unwrap();
    assert_eq!(gamma.field::<String>("id").unwrap().len(), 13);
    let data = gamma.get("param").unwrap();
    assert_eq!(data.to_json(), serde_json::json!({"bytes": null, "shape": [8], "dtype": "F32"}));
    assert!(matches!(data.get("bytes"), Some(Value::Bytes(bytes)) if bytes[..4] == 2f32.to_le_bytes()));
}

#[test]
fn any_flipped_bit_or_lost_tail_is_noticed() {
    let bytes = encode(&resumable());
    for position in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[position] ^= 1 << (position % 8);
        refusal(&flipped);
        assert_refused(&bytes[..position], "damaged");
    }
}

#[test]
fn a_damaged_or_newer_file_names_the_intact_ones_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    finished().save(&path("best.mpk")).unwrap();
    resumable().save(&path("epoch2.mpk")).unwrap();
    let whole = encode(&resumable());
    std::fs::write(path("epoch3.mpk"), &whole[..100]).unwrap();
    let mut newer = whole.clone();
    newer[1 + "_format_version".len()] = 3;
    for (bytes, problem) in [(&whole[..500], "damaged"), (&newer[..], "newer format, version 3")] {
        std::fs::write(path("last.mpk"), bytes).unwrap();
        let error = load(&path("last.mpk")).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.exit_code(), 2);
        for part in ["last.mpk", problem, "best.mpk (for --weights)", "epoch2.mpk (for --resume)"] {
            assert!(message.contains(part), "no {part:?} in: {message}");
        }
        assert!(!message.contains("epoch3"), "{message}");
    }
}

#[test]
fn a_non_finite_weight_never_replaces_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("last.mpk");
    resumable().save(&path).unwrap();
    let mut diverged = resumable();
    diverged.training.as_mut().unwrap().state.model.get_mut("model.0.bn.bias").unwrap().values[3] = f32::NAN;
    assert!(diverged.save(&path).unwrap_err().to_string().contains("model.0.bn.bias is not finite"));
    assert_eq!(load(&path).unwrap(), resumable());
}

#[test]
fn a_full_disk_is_reported_as_such() {
    let Checkpoint { spec, names, weights, usage, .. } = finished();
    let contents = super::super::mpk::Contents::new((&spec, &names, &usage), &weights, None).unwrap();
    let error = contents.write(&mut &mut [0; 500][..]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::WriteZero);
}

#[test]
fn training_state_that_does_not_fit_the_model_is_refused() {
    let mut checkpoint = resumable();
    checkpoint.training.as_mut().unwrap().state.first_moment.insert("model.0.bn.bias".into(), ramp(&[9], 0.0));
    assert_refused(&encode(&checkpoint), "`first_moment` does not fit");
}

#[test]
fn what_would_not_load_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("last.mpk");
    let with_values = |count: usize| {
        let mut checkpoint = resumable();
        checkpoint.training.as_mut().unwrap().progress = vec![0; count].into();
        checkpoint
    };
    with_values(1_999_000).save(&path).unwrap();
    assert!(with_values(1_999_700).save(&path).unwrap_err().to_string().contains("values are over the limit"));
    let mut deep = finished();
    deep.weights.insert(["a"; 50].join("."), ramp(&[1], 0.0));
    assert!(deep.save(&path).unwrap_err().to_string().contains("too long a name"));
    assert!(load(&path).unwrap().training.is_some());

    let (checkpoint, bytes) = (finished(), encode(&finished()).len() as u64);
    let contents = super::super::mpk::Contents::new(
        (&checkpoint.spec, &checkpoint.names, &checkpoint.usage),
        &checkpoint.weights,
        None,
    )
    .unwrap();
    assert_eq!([bytes, bytes - 1].map(|limit| contents.check_limits(limit).is_ok()), [true, false]);
}
