use std::path::Path;

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::error::{ErrorKind, Result};
use crate::net::batch::{Images, Logits};
use crate::net::fold::fold;
use crate::net::params::{check_weights, fresh_weights};
use crate::net::summary::Summary;
use crate::tensor::{CpuBackend, cpu_forward, plain_forward};

const TINY: &str = include_str!("../../configs/models/tiny.yaml");

fn built(text: &str) -> Result<Architecture> {
    Architecture::from_text(text)
}

fn edited(from: &str, to: &str) -> Result<Architecture> {
    assert!(TINY.contains(from), "{from}");
    built(&TINY.replacen(from, to, 1))
}

/// Folding turns each one's weight and bias into one bias.
fn norm_channels(graph: &crate::net::graph::Graph) -> u64 {
    let norms = graph.nodes.iter().filter(|node| matches!(node.op, crate::net::graph::Op::Norm(_)));
    norms.map(|node| node.channels as u64).sum()
}

#[test]
fn the_p6_models_have_four_levels_and_the_published_sizes() {
    // Millions of parameters, as the release notes round them.
    for (name, millions) in
        [("yolov5n6", 3.2), ("yolov5s6", 12.6), ("yolov5m6", 35.7), ("yolov5l6", 76.8), ("yolov5x6", 140.7)]
    {
        let graph = Architecture::named(name, |_| ()).graph;
        assert_eq!((graph.strides(), graph.size_multiple()), (vec![8, 16, 32, 64], 64));
        let found = (Summary::of(&graph).parameters - norm_channels(&graph)) as f64 / 1e6;
        assert!((found - millions).abs() < 0.1, "{name}: {found}");
    }
}

#[test]
fn built_in_models_are_found_by_name_but_never_stand_in_for_a_users_missing_file() {
    let small = load_spec(Path::new("yolov5s")).unwrap();
    for name in ["yolov5s.yaml", "YOLOv5s.yml", "./models/yolov5s.yaml", "models\\yolov5s.yaml"] {
        assert_eq!(load_spec(Path::new(name)).unwrap(), small);
    }
    for name in ["mine/yolov5s.yaml", "yolov5q"] {
        assert!(load_spec(Path::new(name)).unwrap_err().to_string().contains("one of yolov5n, "));
    }
}

#[test]
fn other_spellings_give_the_same_graph() {
    let expected = built(TINY).unwrap().graph;
    for (from, to) in [
        ("nc: 80", "nc: '80'\nch: 3\nactivation: nn.SiLU()"),
        ("nc: 80", "nc: 80.0"),
        ("[None, 2, nearest]", "[null, 2.0, 'nearest']"),
        ("[64, False]", "[64, false, 1, 0.5]"),
        ("[32, 3, 2]", "[32, [3, 3], 2, None, 1]"),
        ("[[-1, 5], 1", "[[8, -4], 1"),
        ("[nc, anchors]", "[80, anchors]"),
    ] {
        assert_eq!(edited(from, to).unwrap().graph, expected, "{to}");
    }
}

#[test]
fn each_fault_is_named_with_its_place() {
    for (from, to, message) in [
        ("C3, [32]", "C3TR, [32]", "layer 3 (C3TR): this module is not supported; use Conv, "),
        ("[32, 3, 2]", "[32, 3, 2, None, 4]", "layer 1 (Conv): a group count of 4 is not supported"),
        ("[32, 3, 2]", "[32, 3, 3]", "layer 1 (Conv): the stride is 3"),
        ("[32, 3, 2]", "[32, 3, 2, 0]", "layer 1 (Conv): the padding 0"),
        ("[32, 3, 2]", "[]", "layer 1 (Conv): it has no channel count"),
        ("[-1, 1, C3, [32]]", "[-1, C3, [32]]", "layer 3, in `backbone`, cannot be read"),
        ("[[-1, 5], 1", "[[-1, 12], 1", "layer 9 (Concat): it reads layer 12"),
        ("[[-1, 5], 1", "[[-1, 3], 1", "layer 9 (Concat): its inputs have the strides [16, 8]"),
        ("2, nearest", "2, bilinear", "layer 8 (nn.Upsample): only nearest"),
        ("[13, 10, 7]", "[13, 10]", "layer 14 (Detect): it has 2 inputs, but `anchors` has 3"),
        ("- [[13, 10, 7]", "# ", "the last layer is not Detect"),
        ("8, 8, 12", "8, 12", "`anchors` is uneven"),
        ("8, 8, 12", "0, 8, 12", "`anchors` has the size 0"),
        ("nc: 80", "", "`nc` is missing"),
        ("nc: 80", "nc: 0", "the class count `nc` is 0"),
        ("nc: 80", "nc: 80\nch: 1", "only RGB"),
        ("nc: 80", "nc: 80\nactivation: nn.Mish()", "the activation nn.Mish() is not supported"),
        ("width_multiple: 1.0", "width_multiple: .nan", "`width_multiple` is NaN"),
        ("width_multiple: 1.0", "width_multiple: 64", "over the limit of 500000000"),
        ("[32, 3, 2]", "[99999999999, 3, 2]", "from 1 to 16384"),
        ("[-1, 1, C3", "[-1, 4000, C3", "the limit of 12288 operations"),
        ("[-1, 1, Conv, [32, 3, 2]]", "[-1, 9, Conv, [32, 3, 2]]", "the stride outside 1 to 256"),
    ] {
        let error = edited(from, to).map(drop).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Input && text.starts_with("my.yaml: ") && text.contains(message),
            "{to}: {text}"
        );
    }
}

#[test]
fn a_mutated_description_is_refused_or_runs() {
    let words = ["0", "1", "2", "3", "5", "-1", "-2", "7", "1e30", "-9223372036854775808", "[]", "None", "SPP", "C3"];
    let original = TINY.lines().map(|line| line.split('#').next().unwrap()).collect::<Vec<_>>().join("\n");
    let original = original.replace("nc: 80", "nc: 1").replace("width_multiple: 1.0", "width_multiple: 0.1");
    let pieces: Vec<_> = original.split_inclusive([',', '[', ']', ':', '\n']).collect();
    let (mut random, mut ran) = (ChaCha8Rng::seed_from_u64(0), 0);
    for _ in 0..300 {
        let at = random.random_range(0..pieces.len());
        let changed = format!(" {}{}", words.choose(&mut random).unwrap(), pieces[at].chars().last().unwrap());
        let Ok(Architecture { graph, .. }) =
            built(&[pieces[..at].concat(), changed, pieces[at + 1..].concat()].concat())
        else {
            continue;
        };
        if Summary::of(&graph).gflops < 0.6 {
            let side = graph.size_multiple();
            let images = Images { count: 1, height: side, width: side, pixels: vec![9; side * side * 3] };
            let forward = cpu_forward(CpuBackend::Flex, &graph, &fresh_weights(&graph, 0)).unwrap();
            let sides: Vec<_> = forward.forward(&images).unwrap()[0].iter().map(|level| side / level.width).collect();
            assert_eq!(sides, graph.strides());
            ran += 1;
        }
    }
    assert!(ran >= 10, "only {ran} ran");
}

#[test]
fn folded_inference_equals_the_plain_network_on_both_backends() {
    let narrow = |name| Architecture::named(name, |spec| (spec.nc, spec.width_multiple) = (3, 0.04));
    let stock = ["yolo26n", "yolov7", "yolov5s-ghost", "yolov3-tiny"].map(narrow);
    stock
        .into_iter()
        .chain([edited("SPPF, [64, 3]", "SPP, [64, [3, 5]]").unwrap()])
        .for_each(|it| check_inference(&it.graph));
}

fn check_inference(graph: &crate::net::graph::Graph) {
    let (mut weights, mut random) = (fresh_weights(graph, 0), ChaCha8Rng::seed_from_u64(0));
    // Fresh statistics would shrink the signal to nothing within a few layers.
    for (_, tensor) in weights.iter_mut().filter(|(name, _)| name.ends_with("running_var")) {
        tensor.values.fill_with(|| random.random_range(0.1..0.2));
    }
    let images = Images {
        count: 2,
        height: 64,
        width: 96,
        pixels: (0..2 * 64 * 96 * 3).map(|_| random.random::<u8>()).collect(),
    };
    let flat =
        |logits: Vec<Vec<Logits>>| logits.into_iter().flatten().flat_map(|level| level.values).collect::<Vec<_>>();
    let expected = flat(plain_forward(graph, &weights, &images).unwrap());
    let [ndarray, flex] = [CpuBackend::NdArray, CpuBackend::Flex]
        .map(|backend| flat(cpu_forward(backend, graph, &weights).unwrap().forward(&images).unwrap()));
    assert!(ndarray == flex && flex.len() == expected.len());
    assert!(
        flex.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4 * expected.abs().max(1.0))
    );
}

#[test]
fn layers_that_no_output_reads_are_left_out() {
    let text = TINY.replace("[13, 10, 7]", "[10, 7]").replace("  - [8, 8, 12, 18, 18, 12]\n", "");
    let graph = built(&text).unwrap().graph;
    assert_eq!(graph.strides(), [16, 32]);
    assert!(graph.nodes.iter().all(|node| !(11..=13).contains(&node.layer)));
}

#[test]
fn fresh_weights_follow_the_seed_and_start_at_the_priors() {
    let graph = built(TINY).unwrap().graph;
    let weights = fresh_weights(&graph, 1);
    assert!(weights == fresh_weights(&graph, 1) && weights != fresh_weights(&graph, 2));
    let largest = crate::support::largest(weights["model.0.conv.weight"].values.iter().map(|value| value.abs().into()));
    assert!((0.99..=1.0).contains(&(largest * 108_f64.sqrt())));
    let bias = &weights["model.14.m.0.bias"].values[85..];
    for (field, prior) in [(0, 1.0), (4, 8.0 / 6400.0), (5, 0.6 / 79.0)] {
        assert!((bias[field] - f32::ln(prior)).abs() <= 32_f32.sqrt().recip());
    }
    assert_eq!(weights["model.14.anchors"].values[..4], [1.0, 1.0, 1.5, 2.25]);
}

#[test]
fn anchors_go_to_their_levels_in_whichever_order_the_outputs_are_listed() {
    let graph = edited("[13, 10, 7]", "[7, 10, 13]").unwrap().graph;
    assert_eq!(fresh_weights(&graph, 0)["model.14.anchors"].values[..2], [48.0 / 32.0; 2]);
}

#[test]
fn transfer_copies_what_fits_and_the_anchors_only_on_request() {
    let from = fresh_weights(&built(TINY).unwrap().graph, 1);
    let model = built(&TINY.replace("nc: 80", "nc: 2").replace("[8, 8,", "[9, 9,")).unwrap();
    let graph = model.graph.clone();
    for with_anchors in [false, true] {
        let mut into = fresh_weights(&graph, 2);
        assert_eq!(model.transfer(&from, &mut into, with_anchors), from.len() - 7 + usize::from(with_anchors));
        assert!(into["model.0.conv.weight"] == from["model.0.conv.weight"]);
        assert_eq!(into["model.14.anchors"] == from["model.14.anchors"], with_anchors);
        check_weights(&graph, &into, "into").unwrap();
    }
    let message = check_weights(&graph, &from, "a.pt").unwrap_err().to_string();
    assert!(message.starts_with("a.pt: ") && message.contains("model.14.m.0.weight has the shape [255, "), "{message}");
}

#[test]
fn fusing_scales_each_filter_and_shifts_its_bias() {
    let graph = built(TINY).unwrap().graph;
    let mut weights = fresh_weights(&graph, 0);
    for (field, value) in [("weight", 3.0), ("bias", 1.0), ("running_mean", 4.0), ("running_var", 3.999)] {
        weights.get_mut(&format!("model.0.bn.{field}")).unwrap().values[1] = value;
    }
    let folded = fold(&graph, &weights).1;
    let [filters, bias] = ["weight", "bias"].map(|field| &folded[&format!("model.0.conv.{field}")]);
    assert!((filters.values[108] / weights["model.0.conv.weight"].values[108] - 1.5).abs() < 1e-6);
    assert!((bias.values[1] + 5.0).abs() < 1e-5);
}

#[test]
fn classes_keep_their_rows_of_the_head_by_name() {
    let names = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
    for (name, bias, leading) in [("tiny", "model.14.m.1.bias", 5), ("yolo26n", "model.23.one2one_cv3.1.2.bias", 0)] {
        let [old, new] = [2, 3].map(|classes| Architecture::named(name, |spec| spec.nc = classes));
        let (mut from, fresh) = (fresh_weights(&old.graph, 1), fresh_weights(&new.graph, 2));
        from.get_mut(bias).unwrap().values.iter_mut().zip(0_u8..).for_each(|(value, index)| *value = index.into());
        let mut into = fresh.clone();
        assert_eq!(new.carry_classes((&from, &names("cat Dog")), &fresh, &mut into, &names("dog fox cat")), [0, 2]);
        let own = leading as f32;
        assert_eq!(into[bias].values[leading..][..3], [own + 1.0, fresh[bias].values[leading + 1], own]);
        assert_eq!(into[bias].values[..leading], from[bias].values[..leading]);
    }
}

#[test]
fn other_models_and_unclear_sizes_are_refused_by_name() {
    let v8 = include_str!("../../configs/models/yolov8.yaml");
    let v7 = include_str!("../../configs/models/yolov7.yaml");
    for (text, message) in [
        (v8.to_owned(), "add a line `scale: LETTER`"),
        (format!("scale: n\n{}", v8.replace("Detect", "Segment")), "layer 22 (Segment): this module is not supported"),
        (format!("scale: n\n{}", v8.replace("[15, 18, 21]", "[12, 15, 18, 21]")), "P2 and P6"),
        (v7.replace("IDetect", "IAuxDetect"), "the models for 1280 pixels"),
    ] {
        let error = built(&text).map(drop).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
