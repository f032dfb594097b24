//! The head's decoding in ONNX, with the output and the metadata of Ultralytics' own export.

use super::decode::Points;
use crate::onnx::protobuf::{Attribute, FLOAT};
use crate::onnx::{Interface, Layout, Sides, Writer};

/// The rows that the one-to-one head gives.
const MOST_ROWS: usize = 300;

pub fn decode(points: Points, writer: &mut Writer, outputs: &[String]) -> Interface {
    let Points { bins, classes, .. } = points;
    // [batch, channel, point]
    let [sides, logits] = [(0, 4 * bins), (1, classes)].map(|(tower, channels)| {
        let levels = [0, 1, 2].map(|level| writer.reshape(&outputs[2 * level + tower], &[0, channels as i64, -1]));
        writer.concat(&levels, 2)
    });
    let distances = if bins == 1 { sides } else { writer.within("dfl", |writer| means(writer, &sides, bins)) };
    let [centres, strides] = grid(points, writer, outputs);
    let (before, after) = (writer.slice(&distances, 1, 0, 2), writer.slice(&distances, 1, 2, 4));
    let (low, high) = (writer.op("Sub", &[&centres, &before]), writer.op("Add", &[&centres, &after]));
    let halves = if points.one_to_one {
        [low, high]
    } else {
        let (sum, two) = (writer.op("Add", &[&low, &high]), writer.floats(&[], &[2.0]));
        [writer.op("Div", &[&sum, &two]), writer.op("Sub", &[&high, &low])]
    };
    let cells = writer.concat(&halves, 1);
    let (boxes, scores) = (writer.op("Mul", &[&cells, &strides]), writer.op("Sigmoid", &[&logits]));

    let (batch, height, width, count) = match writer.sides {
        Sides::Fixed([batch, height, width]) => {
            (batch, height, width, Some(points.strides.iter().map(|it| height / it * (width / it)).sum::<usize>()))
        }
        Sides::Dynamic => (1, writer.usual_size[0], writer.usual_size[1], None),
    };
    let shape = if points.one_to_one {
        let rows = count.map_or(MOST_ROWS, |count| count.min(MOST_ROWS));
        best_rows(writer, &boxes, &scores, classes, rows);
        vec![rows.into(), 6.into()]
    } else {
        writer.concat(&[boxes, scores], 1);
        vec![(4 + classes).into(), count.map_or("anchors".into(), Into::into)]
    };
    let layout = if points.one_to_one { Layout::Detections } else { Layout::Columns };
    let python = |truth: bool| if truth { "True" } else { "False" };
    let nms = if writer.has_nms { ", 'nms': True" } else { "" };
    let metadata = vec![
        ("task", "detect".into()),
        ("head", "Detect".into()),
        ("batch", batch.to_string()),
        ("imgsz", format!("[{height}, {width}]")),
        ("channels", "3".into()),
        ("end2end", python(points.one_to_one).into()),
        (
            "args",
            format!("{{'batch': {batch}, 'dynamic': {}, 'opset': {}{nms}}}", python(count.is_none()), writer.opset),
        ),
    ];
    Interface { title: "main_graph", output: "output0", layout, shape, metadata }
}

/// From `[batch, 4 * bins, point]` to the mean of each side's softmax.
fn means(writer: &mut Writer, sides: &str, bins: usize) -> String {
    let by_side = writer.reshape(sides, &[0, 4, bins as i64, -1]);
    let by_side = writer.transpose(&by_side, &[0, 1, 3, 2]);
    let weights = writer.op_with("Softmax", &[&by_side], &[Attribute::int("axis", 3)]);
    let weights = writer.transpose(&weights, &[0, 3, 1, 2]);
    let indices = writer.floats(&[1, bins, 1, 1], &Vec::from_iter((0..bins).map(|bin| bin as f32)));
    let means = writer.op_with("Conv", &[&weights, &indices], &[Attribute::ints("kernel_shape", &[1, 1])]);
    writer.reshape(&means, &[0, 4, -1])
}

/// Each point's x and y in cells, `[1, 2, point]`, and its stride, `[1, 1, point]`.
fn grid(points: Points, writer: &mut Writer, outputs: &[String]) -> [String; 2] {
    if let Sides::Fixed([_, height, width]) = writer.sides {
        let of_level = |stride: usize| {
            let (across, count) = (width / stride, width / stride * (height / stride));
            (0..count).map(move |cell| [(cell % across) as f32 + 0.5, (cell / across) as f32 + 0.5, stride as f32])
        };
        let all: Vec<_> = points.strides.into_iter().flat_map(of_level).collect();
        let [x, y, strides] = [0, 1, 2].map(|field| Vec::from_iter(all.iter().map(|point| point[field])));
        return [writer.floats(&[1, 2, all.len()], &[x, y].concat()), writer.floats(&[1, 1, all.len()], &strides)];
    }
    let levels = [0, 1, 2].map(|level| {
        let centres = writer.dynamic_grid(&outputs[2 * level], 0.5, 1.0);
        let [zero, stride] = [0.0, points.strides[level] as f32].map(|value| writer.floats(&[], &[value]));
        let zeros = writer.op("Mul", &[&centres, &zero]);
        let strides = writer.op("Add", &[&zeros, &stride]);
        writer.concat(&[centres, strides], 1)
    });
    let all = writer.concat(&levels, 0);
    let all = writer.transpose(&all, &[1, 0]);
    let all = writer.reshape(&all, &[1, 4, -1]);
    [writer.slice(&all, 1, 0, 2), writer.slice(&all, 1, 2, 3)]
}

/// The highest scores of any point and class, as `[batch, rows, 6]`: corners, score and class.
fn best_rows(writer: &mut Writer, boxes: &str, scores: &str, classes: usize, rows: usize) {
    let [boxes, scores] = [boxes, scores].map(|it| writer.transpose(it, &[0, 2, 1]));
    let (scores, count) = (writer.reshape(&scores, &[0, -1]), writer.ints(&[1], &[rows as i64]));
    let [best, places] = writer.node("TopK", &[&scores, &count], &[Attribute::int("axis", 1)]);
    let [best, places] = [best, places].map(|it| writer.reshape(&it, &[0, -1, 1]));
    let classes = writer.ints(&[], &[classes as i64]);
    let (point, class) = (writer.op("Div", &[&places, &classes]), writer.op("Mod", &[&places, &classes]));
    let point = writer.concat(&[&point; 4], 2);
    let corners = writer.op_with("GatherElements", &[&boxes, &point], &[Attribute::int("axis", 1)]);
    let class = writer.op_with("Cast", &[&class], &[Attribute::int("to", FLOAT.into())]);
    writer.concat(&[corners, best, class], 2);
}
