//! NMS inside the graph, as `detect` does it: each box stands for its best class.

use super::protobuf::{Attribute, FLOAT};
use super::{Layout, Writer};

#[derive(Clone, Copy, Debug)]
pub struct Nms {
    pub conf: f32,
    pub iou: f32,
    pub max_det: usize,
    /// Boxes suppress those of other classes too.
    pub agnostic: bool,
}

/// From a head's `decoded` output to `[batch, max_det, 6]`: corners, score and class, most confident first, then zeros.
pub fn append(writer: &mut Writer, decoded: &str, layout: Layout, classes: usize, nms: Nms) -> String {
    // [batch, box, 4] and [batch, box, class]
    let (xywh, scores) = match layout {
        Layout::Rows => {
            let [xywh, objectness, shares] =
                [(0, 4), (4, 5), (5, 5 + classes)].map(|(from, to)| writer.slice(decoded, 2, from, to));
            (xywh, writer.op("Mul", &[&shares, &objectness]))
        }
        Layout::Columns => {
            let rows = writer.transpose(decoded, &[0, 2, 1]);
            (writer.slice(&rows, 2, 0, 4), writer.slice(&rows, 2, 4, 4 + classes))
        }
        Layout::Detections => unreachable!("a head that needs no NMS is never given one"),
    };
    let class = writer.op_with("ArgMax", &[&scores], &[Attribute::int("axis", 2)]);
    let score = writer.op_with("GatherElements", &[&scores, &class], &[Attribute::int("axis", 2)]);
    let survivors = survivors(writer, &xywh, [&class, &score], classes, nms);

    let (centre, size, half) = (writer.slice(&xywh, 2, 0, 2), writer.slice(&xywh, 2, 2, 4), writer.floats(&[], &[0.5]));
    let reach = writer.op("Mul", &[&size, &half]);
    let [low, high] = ["Sub", "Add"].map(|kind| writer.op(kind, &[&centre, &reach]));
    let class = to_float(writer, &class);
    let rows = writer.concat(&[low, high, score, class], 2);

    // Every other row becomes zeros, and more are added, so that the output has one shape whatever is found.
    let (kept, zero) = (writer.op("GatherND", &[&rows, &survivors]), writer.floats(&[], &[0.0]));
    let zeros = writer.op("Mul", &[&rows, &zero]);
    let rows = writer.op("ScatterND", &[&zeros, &survivors, &kept]);
    let pads = writer.ints(&[6], &[0, 0, 0, 0, nms.max_det as i64, 0]);
    let rows = writer.op("Pad", &[&rows, &pads]);
    let (score, count) = (writer.slice(&rows, 2, 4, 5), writer.ints(&[1], &[nms.max_det as i64]));
    let [_, order] = writer.node("TopK", &[&score, &count], &[Attribute::int("axis", 1)]);
    let order = writer.concat(&[&order; 6], 2);
    writer.op_with("GatherElements", &[&rows, &order], &[Attribute::int("axis", 1)])
}

/// The image and the index of each box that is kept: `[kept, 2]`. `class` and `score` are `[batch, box, 1]`.
fn survivors(writer: &mut Writer, xywh: &str, [class, score]: [&str; 2], classes: usize, nms: Nms) -> String {
    // The operator takes a score for each class. Shifting the boxes apart by class would round them.
    let scores = if nms.agnostic {
        score.into()
    } else {
        let indices = writer.ints(&[classes], &Vec::from_iter(0..classes as i64));
        let is_own = writer.op("Equal", &[class, &indices]);
        let is_own = to_float(writer, &is_own);
        writer.op("Mul", &[&is_own, score])
    };
    let (scores, most) = (writer.transpose(&scores, &[0, 2, 1]), writer.ints(&[1], &[nms.max_det as i64]));
    let [iou, conf] = [nms.iou, nms.conf].map(|threshold| writer.floats(&[1], &[threshold]));
    let centred = [Attribute::int("center_point_box", 1)];
    // [kept, (image, class, box)]
    let selected = writer.op_with("NonMaxSuppression", &[xywh, &scores, &most, &iou, &conf], &centred);
    let columns = writer.ints(&[2], &[0, 2]);
    writer.op_with("Gather", &[&selected, &columns], &[Attribute::int("axis", 1)])
}

fn to_float(writer: &mut Writer, x: &str) -> String {
    writer.op_with("Cast", &[x], &[Attribute::int("to", FLOAT.into())])
}
