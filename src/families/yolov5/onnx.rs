//! The anchor head's decoding in ONNX, with the nodes and the output of YOLOv5's own export.

use super::decode::AnchorDecoder;
use crate::onnx::protobuf::{Attribute, signed};
use crate::onnx::{Interface, Layout, Sides, Writer};

pub fn decode(decoder: &AnchorDecoder, writer: &mut Writer, outputs: &[String]) -> Interface {
    let levels: Vec<_> =
        outputs.iter().enumerate().map(|(index, logits)| level(decoder, writer, index, logits)).collect();
    writer.concat(&levels, 1);
    let rows = match writer.sides {
        Sides::Fixed([_, height, width]) => {
            let cells: usize = decoder.strides.iter().map(|stride| height / stride * (width / stride)).sum();
            (cells * decoder.anchors.len() / decoder.strides.len() / 2).into()
        }
        Sides::Dynamic => "anchors".into(),
    };
    Interface {
        title: "yolov5",
        output: "output0",
        layout: Layout::Rows,
        shape: vec![rows, decoder.fields.into()],
        metadata: Vec::new(),
    }
}

/// From a head's logits to `[batch, anchor * y * x, 5 + nc]`.
fn level(decoder: &AnchorDecoder, writer: &mut Writer, level: usize, logits: &str) -> String {
    let (stride, fields) = (decoder.strides[level], decoder.fields);
    let anchors = decoder.anchors.len() / decoder.strides.len() / 2;
    // Fixed graphs spell out their shapes and constants, since small runtimes infer and broadcast little.
    // `grid` is y and x, as in YOLOv5, or in a dynamic graph the two as one axis.
    let (batch, cells, grid, corners) = match writer.sides {
        Sides::Fixed([batch, height, width]) => {
            let (height, width) = (height / stride, width / stride);
            let corner = |cell: usize| [cell % width, cell / width].map(|at| (at as f32 - 0.5) * stride as f32);
            let corners: Vec<_> = (0..height * width).flat_map(corner).collect();
            let corners = writer.floats(&[1, anchors, height, width, 2], &corners.repeat(anchors));
            (batch as i64, Some(height * width), vec![height, width], corners)
        }
        Sides::Dynamic => {
            (0, None, vec![1], writer.within("grid", |writer| writer.dynamic_grid(logits, -0.5, stride as f32)))
        }
    };
    let count = |per_cell: usize| cells.map_or(-1, |cells| (cells * per_cell) as i64);
    let sides = if cells.is_some() { signed(&grid) } else { vec![-1] };
    let x = writer.reshape(logits, &[&[batch, anchors as i64, fields as i64], &sides[..]].concat());
    // [batch, anchor, y, x, 5 + nc]
    let last = 2 + grid.len();
    let order: Vec<_> = [0, 1].into_iter().chain(3..=last).chain([2]).collect();
    let x = writer.op_with("Transpose", &[&x], &[Attribute::ints("perm", &order)]);
    let x = writer.op("Sigmoid", &[&x]);
    let (axis, parts) = (Attribute::int("axis", last as i64), [2, 2, fields - 4]);
    let [centre, size, scores] = if writer.opset < 13 {
        writer.node("Split", &[&x], &[axis.clone(), Attribute::ints("split", &parts)])
    } else {
        let parts = writer.ints(&[3], &signed(&parts));
        writer.node("Split", &[&x, &parts], std::slice::from_ref(&axis))
    };

    let reach = writer.floats(&[], &[2.0 * stride as f32]);
    let centre = writer.op("Mul", &[&centre, &reach]);
    let centre = writer.op("Add", &[&centre, &corners]);

    let repeats = cells.unwrap_or(1);
    let sizes = decoder.anchors[level * anchors * 2..][..anchors * 2].chunks_exact(2);
    let largest: Vec<_> = sizes.flat_map(|size| size.repeat(repeats)).map(|v| 4.0 * v * stride as f32).collect();
    let largest = writer.floats(&[&[1, anchors], &grid[..], &[2]].concat(), &largest);
    let two = writer.floats(&[], &[2.0]);
    let size = writer.op("Pow", &[&size, &two]);
    let size = writer.op("Mul", &[&size, &largest]);

    let rows = writer.op_with("Concat", &[&centre, &size, &scores], &[axis]);
    writer.reshape(&rows, &[batch, count(anchors), fields as i64])
}
