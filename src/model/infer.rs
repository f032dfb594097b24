//! Inference on the CPU, with BatchNorm fused. A call uses one thread, and many threads may call at once.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use burn::backend::TensorMetadata;
use burn::backend::tensor::FloatTensor;

use super::weights::{check_weights, fuse};
use crate::error::Result;
use crate::kernels::cpu::Window;
use crate::kernels::cpu::inference::{Buffers, Filters, InferenceOps};
use crate::net::batch::{Images, Logits};
use crate::net::engine::Forward;
use crate::net::graph::{Graph, NodeId, Op};
use crate::net::weights::Weights;

/// Which of Burn's CPU backends holds the tensors. Both run the same kernels, to the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuBackend {
    NdArray,
    Flex,
}

/// Takes unfused weights, and keeps its own fused copy.
pub fn cpu_forward(backend: CpuBackend, graph: &Graph, weights: &Weights) -> Result<Box<dyn Forward>> {
    check_weights(graph, weights, "the model")?;
    Ok(match backend {
        #[allow(deprecated, reason = "`--val-device ndarray` names this backend")]
        CpuBackend::NdArray => Box::new(Network::<burn::backend::NdArray>::new(graph, weights)),
        CpuBackend::Flex => Box::new(Network::<burn::backend::Flex>::new(graph, weights)),
    })
}

struct Network<B> {
    graph: Graph,
    /// Per node, for convolutions and heads.
    filters: Vec<Option<Filters>>,
    /// Per node, the last node that reads it.
    last_reader: Vec<NodeId>,
    /// The memory of calls that have returned.
    idle: Mutex<Vec<Buffers>>,
    backend: PhantomData<B>,
}

impl<B: InferenceOps> Network<B> {
    fn new(graph: &Graph, weights: &Weights) -> Self {
        let pack = |op: &Op| {
            let (weight, bias) = fuse(op, weights)?;
            Some(Filters::new(&weight, &bias.values, Window::of(op), matches!(op, Op::Conv { .. })))
        };
        let mut last_reader = vec![0; graph.nodes.len()];
        for (id, node) in graph.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| last_reader[input] = id);
        }
        let filters = graph.nodes.iter().map(|node| pack(&node.op)).collect();
        Self { graph: graph.clone(), filters, last_reader, idle: Mutex::default(), backend: PhantomData }
    }

    fn image(&self, pixels: &[u8], size: [usize; 2], buffers: &mut Buffers) -> Vec<Logits> {
        const LIVE: &str = "a node's output is kept until its last reader";
        let mut outputs: Vec<Option<FloatTensor<B>>> = Vec::with_capacity(self.graph.nodes.len());
        for (id, (node, filters)) in self.graph.nodes.iter().zip(&self.filters).enumerate() {
            let branch = (node.op == Op::Add).then(|| outputs[node.inputs[1]].take()).flatten();
            let inputs: Vec<_> = node.inputs.iter().filter_map(|&input| outputs[input].as_ref()).collect();
            let packed = || filters.as_ref().expect("every convolution has filters");
            let output = match node.op {
                Op::Input => B::image(pixels, size, buffers),
                Op::Conv { .. } => B::fused_conv(inputs[0], packed(), buffers),
                // The caller keeps these, so they must not take a buffer with them.
                Op::Head { .. } => B::fused_conv(inputs[0], packed(), &mut Buffers::default()),
                Op::Add => B::add_shortcut(branch.expect(LIVE), inputs[0]),
                Op::Concat => B::join_channels(&inputs, buffers),
                Op::Upsample => B::upsample(inputs[0], buffers),
                Op::MaxPool { kernel } => B::max_pool(inputs[0], kernel, buffers),
            };
            outputs.push(Some(output));
            let spent = node.inputs.iter().filter(|&&input| self.last_reader[input] == id);
            spent.filter_map(|&input| outputs[input].take()).for_each(|tensor| B::recycle(tensor, buffers));
        }
        let logits = |&head: &NodeId| {
            let tensor = outputs[head].take().expect(LIVE);
            let [_, height, width, _] = tensor.shape().dims();
            Logits { height, width, values: B::into_values(tensor) }
        };
        self.graph.heads.iter().map(logits).collect()
    }
}

impl<B: InferenceOps> Forward for Network<B> {
    fn forward(&self, images: &Images) -> Result<Vec<Vec<Logits>>> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut buffers = idle().pop().unwrap_or_default();
        let (size, len) = ([images.height, images.width], images.height * images.width * 3);
        let logits = (0..images.count).map(|at| self.image(&images.pixels[at * len..][..len], size, &mut buffers));
        let logits = logits.collect();
        idle().push(buffers);
        Ok(logits)
    }

    fn wants_batches(&self) -> bool {
        false
    }
}
