//! `.pt` files as users have them.

use super::torch::{Object, Saver, call, dict, instance, int, list, text, tuple, yaml};
use super::*;

fn load_bytes(bytes: &[u8]) -> Checkpoint {
    decode(bytes, Prefer::Ema, "test").unwrap()
}

/// A file whose model has no weights, only these attributes.
fn file_with(saver: &mut Saver, attributes: Vec<(&str, Object)>) -> Vec<u8> {
    let model = saver.model(&Weights::new(), attributes);
    saver.file(&dict([("model", model)]))
}

#[test]
fn half_bfloat16_and_float_files_give_the_same_model() {
    for class in ["HalfStorage", "BFloat16Storage", "FloatStorage"] {
        let mut saver = Saver::new(class);
        let model = saver.model(&weights(1.0), vec![("names", list([text("cat"), text("犬")]))]);
        assert_eq!(load_bytes(&saver.file(&dict([("model", model), ("ema", b"N".to_vec())]))), finished(), "{class}");
    }
}

#[test]
fn inference_takes_the_ema_and_training_takes_the_model() {
    let mut saver = Saver::new("HalfStorage");
    let (model, ema) = (saver.model(&weights(2.0), vec![]), saver.model(&weights(1.0), vec![]));
    let fitness = call("numpy.core.multiarray", "_reconstruct", [b"C\x02ab".to_vec()]);
    let options = dict([("save_dir", call("pathlib", "WindowsPath", [text("runs")]))]);
    let file = saver.file(&dict([("best_fitness", fitness), ("model", model), ("ema", ema), ("opt", options)]));
    assert_eq!(load_bytes(&file).weights, weights(1.0));
    assert_eq!(decode(&file, Prefer::Trained, "test").unwrap().weights, weights(2.0));
}

#[test]
fn a_model_saved_alone_or_inside_data_parallel_or_recompressed_is_read() {
    let mut saver = Saver::new("FloatStorage");
    let model = saver.model(&weights(1.0), vec![]);
    let wrapped = instance([("_modules", dict([("module", model.clone())]))]);
    let deflated = saver.file_of_pickle(&[&model[..], b"."].concat(), zip::CompressionMethod::Deflated);
    for file in [saver.file(&model), saver.file(&dict([("model", wrapped)])), deflated] {
        assert_eq!(load_bytes(&file).weights, weights(1.0));
    }
}

#[test]
fn names_come_from_a_dict_by_index_and_may_be_numbers_or_missing() {
    let names = |names| load_bytes(&file_with(&mut Saver::new("HalfStorage"), vec![("names", names)])).names;
    assert_eq!(names([b"}(".to_vec(), int(1), text("b"), int(0), text("a"), b"u".to_vec()].concat()), ["a", "b"]);
    assert_eq!(names(list([int(-20), vec![0x89], text("a third")])), ["-20", "False"]);
    assert_eq!(names(b"N".to_vec()), ["class0", "class1"]);
}

#[test]
fn strided_and_offset_views_are_read_in_row_major_order() {
    let mut saver = Saver::new("HalfStorage");
    let storage = ramp(&[16], 0.0).values;
    // [1, channel, y, x] with channels last in memory, two values into the storage.
    let buffers = dict([("view", saver.view(&storage, 2, &[1, 3, 2, 2], &[12, 1, 6, 3]))]);
    let found = &load_bytes(&file_with(&mut saver, vec![("_buffers", buffers)])).weights["view"];
    assert_eq!(found.shape, [1, 3, 2, 2]);
    assert_eq!(found.values, [2, 5, 8, 11, 3, 6, 9, 12, 4, 7, 10, 13].map(|index| storage[index]));
}

#[test]
fn an_overflowed_variance_is_mended_but_other_non_finite_weights_are_refused() {
    let file = |name: &str| {
        let mut saver = Saver::new("HalfStorage");
        let model = saver.model(&Weights::from([(name.into(), HostTensor::filled([1], 1e6))]), vec![]);
        saver.file(&model)
    };
    assert_eq!(load_bytes(&file("bn.running_var")).weights["bn.running_var"].values, [65504.0]);
    assert_refused(&file("conv.weight"), "conv.weight is not finite");
}

#[test]
fn code_in_a_pickle_is_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let witness = folder.path().join("made");
    let payload = call("os", "mkdir", [text(witness.to_str().unwrap())]);
    assert_eq!(load_bytes(&file_with(&mut Saver::new("HalfStorage"), vec![("hyp", payload)])).spec, finished().spec);
    assert!(!witness.exists());
}

#[test]
fn files_of_other_kinds_are_named_for_what_they_are() {
    let mut saver = Saver::new("FloatStorage");
    let state_dict = dict([("model.0.conv.weight", saver.view(&[1.0], 0, &[1], &[1]))]);
    assert_refused(&saver.file(&state_dict), "state dict");
    assert_refused(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
    assert_refused(b"\n<!DOCTYPE html>", "web page");
    assert_refused(b"\x80\x02\x8a\x0a", "PyTorch 1.6");
    assert_refused(b"", "empty");
}

#[test]
fn a_cut_off_or_altered_file_is_called_damaged() {
    let mut saver = Saver::new("FloatStorage");
    let model = saver.model(&weights(1.0), vec![]);
    let mut file = saver.file(&model);
    assert_refused(&file[..file.len() / 2], "damaged");
    // A value of the first storage, which only its CRC guards.
    file[30 + "best/data/0".len()] ^= 1;
    assert_refused(&file, "data/0");
}

#[test]
fn a_file_saved_without_checksums_is_read() {
    let mut saver = Saver::new("FloatStorage");
    let model = saver.model(&weights(1.0), vec![]);
    let mut file = saver.file(&model);
    for entry in 0..file.len() - 20 {
        if file[entry..].starts_with(b"PK\x01\x02") {
            file[entry + 16..entry + 20].fill(0);
        }
    }
    assert_eq!(load_bytes(&file).weights, weights(1.0));
}

fn altered(alter: impl FnOnce(&mut Saver)) -> Vec<u8> {
    let mut saver = Saver::new("HalfStorage");
    alter(&mut saver);
    let model = saver.model(&weights(1.0), vec![]);
    saver.file(&model)
}

#[test]
fn a_module_of_another_class_or_one_too_many_is_refused_by_name() {
    for (name, class) in [
        ("model.0.act", "Mish"),
        ("model.0.bn", "GroupNorm"),
        ("model.0", "GhostConv"),
        ("model.0.attention", "SqueezeExcite"),
        ("model.1", "CARAFE"),
        ("model.2", "Segment"),
        ("model.3", "NMS"),
    ] {
        let file = altered(|saver| _ = saver.classes.insert(name, class));
        assert_refused(&file, &format!("{name} is {class}, but"));
    }
    assert_refused(&altered(|saver| _ = saver.classes.remove("model.0.act")), "model.0 has no `act`");
}

#[test]
fn a_module_with_other_settings_is_refused_by_name() {
    let pair = |a, b| tuple([int(a), int(b)]);
    let cases = [
        ("model.0.conv", "stride", pair(2, 2), pair(2, 1), "model.0.conv (Conv2d) has stride 2, 1, but 2"),
        ("model.0.conv", "dilation", pair(1, 1), pair(2, 2), "has dilation 2, 2, but 1"),
        ("model.0.conv", "padding_mode", text("zeros"), text("reflect"), "has padding_mode reflect"),
        ("model.0.bn", "eps", yaml(&0.001.into()), yaml(&1e-5.into()), "has eps 0.00001, but 0.001"),
        ("model.1", "mode", text("nearest"), text("bilinear"), "model.1 (Upsample) has mode bilinear"),
        ("model.2", "f", list([int(-1)]), list([int(0)]), "model.2 reads the layers 0, but 1"),
    ];
    for (module, key, stock, other, message) in cases {
        load_bytes(&altered(|saver| saver.attributes.push((module, key, stock))));
        assert_refused(&altered(|saver| saver.attributes.push((module, key, other))), message);
    }
}
