//! Which column each channel lies in.
//!
//! Kernels move whole vectors, so wherever a concatenation or a slice cuts a tensor, the channels before the cut are
//! padded. Padding has zero weights, so it stays zero and gets no gradient.

use std::collections::BTreeSet;

use crate::net::graph::{Graph, NodeId, Op};

/// The columns of one node's output.
#[derive(Clone)]
pub struct Channels {
    /// The column of each channel.
    pub columns: Vec<usize>,
    pub width: usize,
}

impl Channels {
    /// `cuts` include the end.
    pub fn new(cuts: impl IntoIterator<Item = usize>, lanes: usize) -> Self {
        let mut channels = Self { columns: Vec::new(), width: 0 };
        for end in cuts {
            let count = end - channels.columns.len();
            channels.columns.extend(channels.width..channels.width + count);
            channels.width += count.next_multiple_of(lanes);
        }
        channels
    }
}

/// All of `part` must lie as `whole` does from the channel `start` on.
struct Link {
    whole: NodeId,
    start: usize,
    part: NodeId,
}

/// By node. Tensors that an operation ties together get the same cuts, so that none ever has to be rearranged.
pub fn arrange(graph: &Graph, lanes: usize) -> Vec<Channels> {
    let mut cuts: Vec<_> = graph.nodes.iter().map(|node| BTreeSet::from([0, node.channels])).collect();
    let mut links = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        match node.op {
            Op::Input { .. } | Op::Conv { .. } => {}
            Op::Depthwise { .. }
            | Op::Norm(_)
            | Op::Bias(_)
            | Op::Scale(_)
            | Op::Act(_)
            | Op::Add
            | Op::Detach
            | Op::Upsample
            | Op::MaxPool(_) => links.extend(node.inputs.iter().map(|&part| Link { whole: id, start: 0, part })),
            Op::Slice { start } => links.push(Link { whole: node.inputs[0], start, part: id }),
            Op::Concat => {
                let mut start = 0;
                for &part in &node.inputs {
                    links.push(Link { whole: id, start, part });
                    start += graph.nodes[part].channels;
                }
            }
            Op::Attention(sizes) => {
                cuts[node.inputs[0]].extend((0..sizes.heads).flat_map(|head| sizes.starts(head)));
                cuts[id].extend((0..sizes.heads).map(|head| head * sizes.value));
            }
        }
    }
    let count = |cuts: &[BTreeSet<usize>]| cuts.iter().map(BTreeSet::len).sum::<usize>();
    let mut before = 0;
    while std::mem::replace(&mut before, count(&cuts)) != before {
        for &Link { whole, start, part } in links.iter().chain(links.iter().rev()) {
            let inner =
                Vec::from_iter(cuts[whole].range(start..start + graph.nodes[part].channels).map(|cut| cut - start));
            cuts[part].extend(inner);
            let outer = Vec::from_iter(cuts[part].iter().map(|cut| cut + start));
            cuts[whole].extend(outer);
        }
    }
    cuts.into_iter().map(|cuts| Channels::new(cuts, lanes)).collect()
}
