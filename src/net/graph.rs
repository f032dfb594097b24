//! A network flattened to a few primitive operations. Every backend and the ONNX export walk this one graph.

/// An index into [`Graph::nodes`].
pub type NodeId = usize;

/// BatchNorm's epsilon.
pub const BN_EPSILON: f32 = 1e-3;
/// How far running statistics move towards a batch's.
pub const BN_MOMENTUM: f32 = 0.03;

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// RGB / 255. Always node 0.
    Input,
    /// A square, dense convolution without bias, then BatchNorm and SiLU. Its entries are `{name}.conv.weight` and
    /// `{name}.bn.*`. The stride is 1 or 2, and the padding makes each side exactly the input's over the stride.
    Conv { name: String, kernel: usize, stride: usize, pad: usize },
    /// A 1x1 convolution with bias and nothing after it. Its entries are `{name}.weight` and `{name}.bias`.
    Head { name: String },
    /// A Bottleneck's shortcut. The inputs are the block's input, then a `Conv` that nothing else reads.
    Add,
    /// Joins the inputs along the channels, in order.
    Concat,
    /// Nearest-neighbour, by 2.
    Upsample,
    /// An odd window at stride 1, padded with minus infinity to keep the size.
    MaxPool { kernel: usize },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    /// Earlier nodes only.
    pub inputs: Vec<NodeId>,
    /// Output channels.
    pub channels: usize,
    /// Input pixels per output cell, along one side.
    pub stride: usize,
    /// The row of the YAML graph that this node comes from.
    pub layer: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// In the order of execution. Every node leads to a head.
    pub nodes: Vec<Node>,
    /// The `Head` node of each level.
    pub heads: Vec<NodeId>,
    pub classes: usize,
    /// Anchors per level.
    pub anchors: usize,
    /// The entry that holds the anchors, such as `model.24.anchors`.
    pub anchors_name: String,
}

impl Graph {
    /// The stride of each level.
    pub fn strides(&self) -> Vec<usize> {
        self.heads.iter().map(|&head| self.nodes[head].stride).collect()
    }

    /// Image sides must be multiples of this.
    pub fn size_multiple(&self) -> usize {
        self.nodes.iter().map(|node| node.stride).fold(32, usize::max)
    }

    /// Numbers per anchor: the box, objectness and the classes.
    pub fn fields(&self) -> usize {
        5 + self.classes
    }
}
