//! Writes a graph as an ONNX file, with the names that PyTorch's exporter would give. NPU tool chains go by those.
#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod half;
mod nms;
mod ops;
pub mod protobuf;
mod writer;

use std::ops::RangeInclusive;

pub use nms::Nms;
use prost::Message;
use protobuf::{Dimension, OperatorSet, Property, ValueInfo};
pub use writer::Writer;

use crate::error::{Error, Result};
use crate::net::fold::fold;
use crate::net::graph::Graph;
use crate::net::summary::Summary;
use crate::net::weights::Weights;

pub const DEFAULT_OPSET: i64 = 12;
/// The operator sets that the graph can be written in. Earlier ones lack `Range` and the modes of `Resize`.
pub const OPSETS: RangeInclusive<i64> = 11..=20;
/// Protocol buffers end at 2 GiB. This leaves room for the nodes and the names.
const MAX_TENSOR_BYTES: u64 = 2_100_000_000;
const INPUT: &str = "images";

/// What inputs the graph takes.
#[derive(Clone, Copy, Debug)]
pub enum Sides {
    /// So many images of this height and width, both multiples of [`Graph::size_multiple`].
    Fixed([usize; 3]),
    /// Any number of images of any such size.
    Dynamic,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub sides: Sides,
    /// The height and width that the metadata advises for dynamic sides.
    pub usual_size: [usize; 2],
    pub opset: i64,
    /// The network in float16.
    pub half: bool,
    /// Not for a head that gives [`Layout::Detections`].
    pub nms: Option<Nms>,
}

/// How a head's output holds its boxes, after the batch.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// `[box, 5 + nc]`: centre xywh, objectness, class probabilities.
    Rows,
    /// `[4 + nc, box]`: centre xywh, class scores.
    Columns,
    /// `[detection, 6]`: corners, score, class.
    Detections,
}

/// What a head makes of the graph's outputs. The last node that it has added gives the file's one output.
pub struct Interface {
    /// The graph's name.
    pub title: &'static str,
    pub output: &'static str,
    pub layout: Layout,
    /// The output's axes after the batch.
    pub shape: Vec<Dimension>,
    /// Besides the stride and the class names.
    pub metadata: Vec<(&'static str, String)>,
}

/// The bytes of an ONNX file. `graph` and `weights` are as they were trained.
pub fn write(
    (graph, weights): (&Graph, &Weights),
    names: &[String],
    options: Options,
    head: impl FnOnce(&mut Writer, &[String]) -> Interface,
) -> Result<Vec<u8>> {
    let Options { sides, opset, .. } = options;
    let (input, cells): ([Dimension; 4], usize) = match sides {
        Sides::Fixed([batch, height, width]) => (
            [batch, 3, height, width].map(Into::into),
            graph.strides().iter().map(|it| height / it * (width / it)).sum(),
        ),
        Sides::Dynamic => (["batch".into(), 3.into(), "height".into(), "width".into()], 0),
    };
    let too_large =
        || Error::input("the model's grids would pass ONNX's limit of 2 GiB; lower --imgsz or use --dynamic");
    if 4 * (Summary::of(graph).parameters + 12 * cells as u64) > MAX_TENSOR_BYTES {
        return Err(too_large());
    }
    let (mut writer, (folded, weights)) = (Writer::new(options), fold(graph, weights));
    let outputs = ops::network(&mut writer, &folded, &weights);
    let outputs = if options.half { half::lower(&mut writer, &outputs)? } else { outputs };
    writer.scope = format!("/model.{}", graph.layers() - 1);
    let Interface { title, output, layout, mut shape, mut metadata } = head(&mut writer, &outputs);
    if let Some(nms) = options.nms {
        let decoded = writer.out.node.last().expect("a head adds nodes").output[0].clone();
        writer.within("nms", |writer| nms::append(writer, &decoded, layout, names.len(), nms));
        shape = vec![nms.max_det.into(), 6.into()];
        metadata.push(("nms", "True".into()));
    }
    writer.out.node.last_mut().expect("a head adds nodes").output = vec![output.into()];
    let output = ValueInfo::floats(output, [input[0].clone()].into_iter().chain(shape).collect());
    let metadata =
        [("stride", graph.size_multiple().to_string()), ("names", python_dict(names))].into_iter().chain(metadata);
    let model = protobuf::Model {
        ir_version: ir_version(opset),
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: protobuf::Graph {
            name: title.into(),
            input: ValueInfo::floats(INPUT, input.into()),
            output,
            ..writer.out
        },
        opset_import: OperatorSet { version: opset },
        metadata_props: metadata.map(|(key, value)| Property { key: key.into(), value }).collect(),
    };
    if model.encoded_len() > i32::MAX as usize { Err(too_large()) } else { Ok(model.encode_to_vec()) }
}

/// The file format that came out with an operator set.
fn ir_version(opset: i64) -> i64 {
    match opset {
        ..=11 => 6,
        12..=14 => 7,
        15..=18 => 8,
        19.. => 9,
    }
}

/// Readers pass this to Python's `eval`, so no name may end its string.
fn python_dict(names: &[String]) -> String {
    let escape = |letter: char| match letter {
        '\'' | '\\' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.into(),
    };
    let entry =
        |(class, name): (usize, &String)| format!("{class}: '{}'", name.chars().map(escape).collect::<String>());
    format!("{{{}}}", names.iter().enumerate().map(entry).collect::<Vec<_>>().join(", "))
}
