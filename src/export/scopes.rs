//! The names that PyTorch's exporter gives YOLOv5's nodes. NPU tool chains are told by them where to cut the graph.
//!
//! A node's scope lists the modules that were being called when it ran: `/model.2/m/m.0/cv1/conv`.

use crate::net::graph::{Graph, NodeId, Op};

/// The scope of the module that the node stands for.
pub fn of(graph: &Graph, id: NodeId) -> String {
    let node = &graph.nodes[id];
    let layer = format!("/model.{}", node.layer);
    match &node.op {
        Op::Conv { name, .. } => of_module(name),
        // The list of heads is never called itself.
        Op::Head { name } => format!("{layer}/{}", last_module(name)),
        Op::Add => match &graph.nodes[node.inputs[1]].op {
            Op::Conv { name, .. } => of_module(name.rsplit_once('.').map_or(name, |(block, _)| block)),
            _ => layer,
        },
        Op::MaxPool { .. } => {
            let is_pool =
                |id: &NodeId| matches!(graph.nodes[*id].op, Op::MaxPool { .. }) && graph.nodes[*id].layer == node.layer;
            let pools: Vec<NodeId> = (0..graph.nodes.len()).filter(is_pool).collect();
            // SPPF calls one pool again and again, and SPP has a list of them.
            match (
                pools.iter().any(|&pool| is_pool(&graph.nodes[pool].inputs[0])),
                pools.partition_point(|&pool| pool < id),
            ) {
                (true, 0) => format!("{layer}/m"),
                (true, call) => format!("{layer}/m_{call}"),
                (false, index) => format!("{layer}/m.{index}"),
            }
        }
        Op::Input | Op::Concat | Op::Upsample => layer,
    }
}

/// From a name in the state dict. The list of layers is never called itself.
fn of_module(name: &str) -> String {
    let ends = name.match_indices('.').map(|(at, _)| at).chain([name.len()]).skip(1);
    ends.map(|end| format!("/{}", last_module(&name[..end]))).collect()
}

/// A member of a list is known by the list's name and its number.
fn last_module(name: &str) -> &str {
    let start = name.trim_end_matches(|c: char| c == '.' || c.is_ascii_digit()).rfind('.').map_or(0, |dot| dot + 1);
    &name[start..]
}
