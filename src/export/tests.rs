//! The files' structure. `scripts/check_export.py` runs them in ONNX Runtime and OpenCV.

use std::collections::HashSet;

use prost::Message;
use safetensors::{Dtype, SafeTensors};

use super::{Nms, Options, Sides, Target, onnx, ultralytics};
use crate::families::Architecture;
use crate::families::Spec;
use crate::net::params::fresh_weights;
use crate::net::weights::Weights;
use crate::onnx::protobuf::{Dimension, Model, ValueInfo};

fn tiny() -> (Spec, Architecture, Weights, Vec<String>) {
    let model = Architecture::named("tiny", |spec| spec.nc = 2);
    let weights = fresh_weights(&model.graph, 0);
    (model.spec.clone(), model, weights, vec!["猫".into(), "it's\\\n".into()])
}

fn plain(sides: Sides) -> Options {
    Options { sides, usual_size: [64; 2], opset: 12, half: false, nms: None }
}

fn exported(options: Options) -> Model {
    let (_, model, weights, names) = tiny();
    Model::decode(&onnx(&model, &weights, &names, options).unwrap()[..]).unwrap()
}

fn described(value: &ValueInfo) -> String {
    let axis = |axis: &Dimension| if axis.dim_value > 0 { axis.dim_value.to_string() } else { axis.dim_param.clone() };
    format!("{} {}", value.name, value.kind.tensor_type.shape.dim.iter().map(axis).collect::<Vec<_>>().join(" "))
}

#[test]
fn the_graph_has_yolov5s_interface_and_defines_each_value_once_before_its_use() {
    let nms = Some(Nms { conf: 0.25, iou: 0.45, max_det: 9, agnostic: false });
    for (options, interface) in [
        (plain(Sides::Fixed([2, 64, 96])), ["images 2 3 64 96", "output0 2 378 7"]),
        (Options { half: true, nms, ..plain(Sides::Dynamic) }, ["images batch 3 height width", "output0 batch 9 6"]),
        (plain(Sides::Dynamic), ["images batch 3 height width", "output0 batch anchors 7"]),
    ] {
        let graph = exported(options).graph;
        assert_eq!([&graph.input, &graph.output].map(described), interface);
        let mut defined = HashSet::from([&graph.input.name]);
        assert!(graph.initializer.iter().all(|tensor| defined.insert(&tensor.name)));
        for node in &graph.node {
            assert!(node.input.iter().all(|input| defined.contains(input)), "{}", node.name);
            assert!(node.output.iter().all(|output| defined.insert(output)), "{}", node.name);
        }
        assert!(defined.contains(&graph.output.name));
    }
}

#[test]
fn class_names_stay_text_in_the_python_literal() {
    let model = exported(plain(Sides::Dynamic));
    let metadata: Vec<_> = model.metadata_props.iter().map(|property| (&*property.key, &*property.value)).collect();
    assert_eq!(metadata, [("stride", "32"), ("names", r"{0: '猫', 1: 'it\'s\\\x0a'}")]);
}

#[test]
fn a_graph_over_the_formats_limit_is_refused_before_it_is_built() {
    let (_, model, weights, names) = tiny();
    let error = onnx(&model, &weights, &names, plain(Sides::Fixed([1, 1 << 16, 1 << 16]))).map(drop).unwrap_err();
    assert!(error.to_string().contains("2 GiB"), "{error}");
}

#[test]
fn safetensors_hold_every_entry_with_the_description_and_the_names() {
    let (spec, model, weights, names) = tiny();
    let bytes = super::safetensors(&model, &weights, &names, Target::Yolov5).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.len(), weights.len());
    for (name, tensor) in &weights {
        let found = file.tensor(name).unwrap();
        let expected = match name.ends_with("tracked") {
            true => (Dtype::I64, 1_i64.to_le_bytes().to_vec()),
            false => (Dtype::F32, tensor.values.iter().flat_map(|value| value.to_le_bytes()).collect()),
        };
        assert!(found.shape() == tensor.shape && (found.dtype(), found.data().to_vec()) == expected, "{name}");
    }
    let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    assert_eq!(serde_json::from_str::<Spec>(&metadata["yaml"]).unwrap(), spec);
    assert_eq!(serde_json::from_str::<Vec<String>>(&metadata["names"]).unwrap(), names);
}

#[test]
fn nodes_have_the_names_of_yolov5s_own_export() {
    let model = Architecture::named("yolov5n", |spec| (spec.nc, spec.width_multiple) = (1, 0.01));
    let weights = fresh_weights(&model.graph, 0);
    let names = "0/conv/Conv 0/act/Mul 2/cv1/act/Sigmoid 2/m/m.0/cv2/conv/Conv 4/m/m.1/Add 2/Concat 9/m/MaxPool \
                 9/m_2/MaxPool 11/Resize 12/Concat 24/m.0/Conv 24/m.2/Conv 24/Reshape_4 24/Transpose_2 24/Sigmoid_1";
    for sides in [Sides::Fixed([1, 64, 64]), Sides::Dynamic] {
        let nodes =
            Model::decode(&onnx(&model, &weights, &["a".into()], plain(sides)).unwrap()[..]).unwrap().graph.node;
        for name in names.split(' ').map(|name| format!("/model.{name}")) {
            let node = nodes.iter().find(|node| node.name == name).unwrap_or_else(|| panic!("no {name}"));
            assert_eq!(node.output, [format!("{name}_output_0")]);
        }
        let head = nodes.iter().find(|node| node.name == "/model.24/m.1/Conv").unwrap();
        assert_eq!(head.input[..2], ["/model.20/cv3/act/Mul_output_0", "model.24.m.1.weight"]);
    }
}

#[test]
fn a_weight_beyond_float16_is_refused_by_name() {
    let (_, model, mut weights, names) = tiny();
    weights.get_mut("model.0.bn.bias").unwrap().values[0] = 1e6;
    let error = onnx(&model, &weights, &names, Options { half: true, ..plain(Sides::Dynamic) }).map(drop).unwrap_err();
    assert!(error.to_string().starts_with("model.0.") && error.to_string().contains("without --half"), "{error}");
}

#[test]
fn the_description_for_ultralytics_builds_the_same_model_and_settles_sppfs_activation() {
    for (name, activation) in [("yolov5mu", "SiLU"), ("yolov8n", "SiLU"), ("yolo11l", "SiLU"), ("yolo26n", "Identity")]
    {
        let model = Architecture::named(name, |spec| spec.nc = 3);
        assert_eq!(Architecture::from_text(&ultralytics::yaml(&model)).unwrap().spec, model.spec, "{name}");
        let activations = serde_json::to_value(ultralytics::activations(&model)).unwrap();
        assert_eq!(activations, serde_json::json!({"model.9.cv1.act": [activation]}), "{name}");
    }
}
