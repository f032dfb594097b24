//! Inference on the CPU, on a folded graph. A call uses one thread, and many threads may call at once.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use burn::backend::tensor::FloatTensor;

use super::kernels::activation::add_bias;
use super::kernels::conv::add;
use super::kernels::depthwise::{self, Depthwise};
use super::kernels::infer::Prepared;
use super::kernels::over_pixels;
use super::ops::{Buffers, Map, attention, resample};
use super::storage::Storage;
use crate::error::Result;
use crate::net::batch::{Images, Logits};
use crate::net::chains::{Affine, Chain, Filters, Turn, turns};
use crate::net::engine::Forward;
use crate::net::fold::fold;
use crate::net::graph::{Graph, Node, NodeId, Op};
use crate::net::params::check_weights;
use crate::net::weights::Weights;

/// Which of Burn's CPU backends holds the tensors. Both run the same kernels, to the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuBackend {
    NdArray,
    Flex,
}

/// Takes the graph and the weights as they were trained.
pub fn cpu_forward(backend: CpuBackend, graph: &Graph, weights: &Weights) -> Result<Box<dyn Forward>> {
    check_weights(graph, weights, "the model")?;
    Ok(match backend {
        #[allow(deprecated, reason = "`--val-device ndarray` names this backend")]
        CpuBackend::NdArray => Box::new(Network::<burn::backend::NdArray>::new(graph, weights)),
        CpuBackend::Flex => Box::new(Network::<burn::backend::Flex>::new(graph, weights)),
    })
}

/// A chain's parameters, laid out once for the kernels.
#[derive(Default)]
struct Packed {
    dense: Option<Prepared>,
    /// Each tap of a depthwise convolution, or a scale.
    filters: Vec<Vec<f32>>,
    bias: Vec<f32>,
}

impl Packed {
    fn new(chain: &Chain, graph: &Graph, weights: &Weights) -> Self {
        let tensor = |param| &weights[graph.name(param)];
        let (dense, mut filters) = match chain.filters {
            Some(Filters::Dense { weight, window }) => {
                (Some(Prepared::new(pulp::Arch::new(), tensor(weight), window)), Vec::new())
            }
            Some(Filters::Depthwise { weight, kernel }) => (None, depthwise::taps(&tensor(weight).values, kernel)),
            None => (None, Vec::new()),
        };
        let mut bias = vec![0.0; graph.nodes[chain.output].channels];
        match chain.affine {
            Some(Affine::Bias(param)) => bias.clone_from(&tensor(param).values),
            Some(Affine::Scale(param)) => filters.push(tensor(param).values.clone()),
            Some(Affine::Norm(_)) => unreachable!("a folded graph has no BatchNorm"),
            None => {}
        }
        Self { dense, filters, bias: over_pixels(&bias) }
    }

    /// Each piece of the output is finished while it is in the cache.
    fn run(&self, chain: &Chain, x: Map, residual: Option<Map>, out: &mut [f32], scratch: &mut Vec<f32>) {
        let Map { values, height, width, channels } = x;
        let mut in_pieces = |len: usize, fill: &mut dyn FnMut(usize, &mut [f32])| {
            for (index, out) in out.chunks_mut(len).enumerate() {
                fill(index, out);
                add_bias(out, &self.bias, chain.activation);
                residual.iter().for_each(|residual| add(out, &residual.values[index * len..]));
            }
        };
        match (&self.dense, chain.filters) {
            (Some(dense), _) => {
                let conv = dense.on(height, width);
                in_pieces(dense.piece_len(conv), &mut |piece, out| dense.forward(conv, values, piece, out, scratch));
            }
            (None, Some(Filters::Depthwise { kernel, .. })) => {
                let conv = Depthwise { kernel, height, width, channels };
                in_pieces(conv.row_len(), &mut |row, out| conv.forward_row(values, &self.filters, row, out));
            }
            (None, _) => in_pieces(width * channels, &mut |row, out| {
                out.copy_from_slice(&values[row * out.len()..][..out.len()]);
                for scale in &self.filters {
                    out.iter_mut().zip(scale.iter().cycle()).for_each(|(value, scale)| *value *= scale);
                }
            }),
        }
    }
}

struct Network<B> {
    graph: Graph,
    turns: Vec<(Turn, Packed)>,
    /// By node, the last node that reads it.
    last_reader: Vec<NodeId>,
    /// The memory of calls that have returned.
    idle: Mutex<Vec<Buffers>>,
    backend: PhantomData<B>,
}

impl<B: Storage> Network<B> {
    fn new(graph: &Graph, weights: &Weights) -> Self {
        let (graph, weights) = fold(graph, weights);
        let pack = |turn| match turn {
            Turn::Chain(chain) => (turn, Packed::new(&chain, &graph, &weights)),
            Turn::Fused | Turn::Alone => (turn, Packed::default()),
        };
        let turns = turns(&graph).into_iter().map(pack).collect();
        let last_reader = graph.readers().iter().map(|readers| readers.last().copied().unwrap_or(0)).collect();
        Self { graph, turns, last_reader, idle: Mutex::default(), backend: PhantomData }
    }

    fn image(&self, pixels: &[u8], [height, width]: [usize; 2], buffers: &mut Buffers) -> Vec<Logits> {
        const LIVE: &str = "a node's value is kept until its last reader";
        let mut values: Vec<Option<FloatTensor<B>>> = vec![None; self.graph.nodes.len()];
        for (id, (node, (turn, packed))) in self.graph.nodes.iter().zip(&self.turns).enumerate() {
            let shape = [1, height / node.stride, width / node.stride, node.channels];
            let map = |node: NodeId| B::map(values[node].as_ref().expect(LIVE));
            let result = match turn {
                Turn::Fused => None,
                Turn::Alone => {
                    let inputs: Vec<_> = node.inputs.iter().map(|&input| map(input)).collect();
                    Some((id, alone(node, &inputs, pixels, width, buffers)))
                }
                Turn::Chain(chain) => {
                    // The caller keeps the outputs, so they must not take a buffer with them.
                    let (len, is_kept) = (shape.iter().product(), self.graph.outputs.contains(&chain.output));
                    let mut out = if is_kept { vec![0.0; len] } else { buffers.take(len) };
                    packed.run(chain, map(chain.input), chain.residual.map(map), &mut out, &mut buffers.scratch);
                    Some((chain.output, out))
                }
            };
            if let Some((output, result)) = result {
                values[output] = Some(B::from_values(result, shape));
            }
            let spent = node.inputs.iter().filter(|&&input| self.last_reader[input] == id);
            spent.filter_map(|&input| values[input].take()).for_each(|it| buffers.give_back(B::into_values(it)));
        }
        let logits = |&output: &NodeId| {
            let (tensor, stride) = (values[output].take().expect(LIVE), self.graph.nodes[output].stride);
            Logits { height: height / stride, width: width / stride, values: B::into_values(tensor) }
        };
        self.graph.outputs.iter().map(logits).collect()
    }
}

/// `pixels` are the image's, which is `width` wide.
fn alone(node: &Node, inputs: &[Map], pixels: &[u8], width: usize, buffers: &mut Buffers) -> Vec<f32> {
    let whole = |maps: &[Map], buffers: &mut Buffers| {
        resample::infer_gather(&Vec::from_iter(maps.iter().map(|&map| (map, 0..map.channels))), buffers)
    };
    match node.op {
        Op::Input { stacked } => {
            let mut out = buffers.take(pixels.len());
            resample::read_pixels(pixels, width, stacked, &mut out);
            out
        }
        Op::Add => {
            let mut out = whole(&inputs[1..], buffers);
            add(&mut out, inputs[0].values);
            out
        }
        Op::Concat | Op::Detach => whole(inputs, buffers),
        Op::Slice { start } => resample::infer_gather(&[(inputs[0], start..start + node.channels)], buffers),
        Op::Upsample => resample::infer_upsample(inputs[0], buffers),
        Op::MaxPool(pool) => resample::infer_max_pool(inputs[0], pool, buffers),
        Op::Attention(sizes) => attention::infer(inputs[0], sizes, buffers),
        Op::Conv { .. } | Op::Depthwise { .. } | Op::Norm(_) | Op::Bias(_) | Op::Scale(_) | Op::Act(_) => {
            unreachable!("these are always part of a chain")
        }
    }
}

impl<B: Storage> Forward for Network<B> {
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
