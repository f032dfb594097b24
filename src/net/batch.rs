//! What goes into the network and what comes out.

/// Images of one size, as RGB bytes: `[batch, y, x, 3]`. Both sides are multiples of the model's largest stride.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Images {
    pub count: usize,
    pub height: usize,
    pub width: usize,
    pub pixels: Vec<u8>,
}

/// One label of a batch. The box is normalised by the batch's width and height.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub image: u32,
    pub class: u32,
    /// Centre x, centre y, width, height.
    pub xywh: [f32; 4],
}

/// Images with their labels, which are sorted by image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub images: Images,
    pub targets: Vec<Target>,
}

/// One output of a graph, for one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Logits {
    pub height: usize,
    pub width: usize,
    /// `[y, x, channel]`.
    pub values: Vec<f32>,
}
