//! Dense convolution for inference, where the weights can be laid out once for many images.
//!
//! `direct` reads its windows where they lie, and `winograd` takes a quarter of the multiplications for a 3 x 3 window at
//! stride 1. Both spend their time in `product`.

mod direct;
mod product;
mod winograd;

use pulp::{Arch, Simd, WithSimd};

use super::conv::Conv;
use crate::net::graph::Window;
use crate::net::weights::HostTensor;
use product::Panels;

/// Winograd's weights take four times the room, which pays between these numbers of channels.
const FEWEST_CHANNELS: usize = 16;
const MOST_CHANNEL_PAIRS: usize = 1 << 17;

/// One convolution's weights, ready for one instruction set.
pub struct Prepared {
    arch: Arch,
    window: Window,
    inputs: usize,
    outputs: usize,
    is_winograd: bool,
    panels: Panels,
}

impl Prepared {
    /// `weight` is `[outputs, inputs, ky, kx]`.
    pub fn new(arch: Arch, weight: &HostTensor, window: Window) -> Self {
        let (outputs, inputs, taps) = (weight.shape[0], weight.shape[1], window.kernel * window.kernel);
        let pays = inputs.min(outputs) >= FEWEST_CHANNELS && inputs * outputs <= MOST_CHANNEL_PAIRS;
        let fills_vectors = [inputs, outputs].iter().all(|channels| channels % product::lanes(arch) == 0);
        let is_winograd = pays && fills_vectors && window == Window { kernel: 3, stride: 1, pad: 1 };
        let panels =
            Panels::new(arch, inputs * if is_winograd { winograd::POINTS } else { taps }, outputs, |output, column| {
                let filters = weight.values[output * inputs * taps..].chunks_exact(taps).take(inputs);
                for (input, filter) in filters.enumerate() {
                    let transformed = is_winograd.then(|| winograd::transform_filter(filter));
                    let values = transformed.as_ref().map_or(filter, |values| values);
                    values.iter().enumerate().for_each(|(tap, &value)| column[tap * inputs + input] = value);
                }
            });
        Self { arch, window, inputs, outputs, is_winograd, panels }
    }

    /// Its sizes on such an input.
    pub fn on(&self, height: usize, width: usize) -> Conv {
        Conv { window: self.window, height, width, inputs: self.inputs, outputs: self.outputs }
    }

    /// Values in one piece of the output.
    pub fn piece_len(&self, conv: Conv) -> usize {
        conv.outputs * if self.is_winograd { winograd::piece_rows(conv) * conv.width } else { direct::PIECE }
    }

    /// Fills `out`, which is one image's piece number `piece`. `scratch` is only space.
    pub fn forward(&self, conv: Conv, x: &[f32], piece: usize, out: &mut [f32], scratch: &mut Vec<f32>) {
        self.arch.dispatch(Piece { prepared: self, conv, x, piece, out, scratch });
    }
}

struct Piece<'a> {
    prepared: &'a Prepared,
    conv: Conv,
    x: &'a [f32],
    piece: usize,
    out: &'a mut [f32],
    scratch: &'a mut Vec<f32>,
}

impl WithSimd for Piece<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { prepared: Prepared { is_winograd, panels, .. }, conv, x, piece, out, scratch } = self;
        if *is_winograd {
            winograd::forward(simd, conv, panels, x, piece * winograd::piece_rows(conv), out, scratch);
        } else {
            direct::forward(simd, conv, panels, x, piece * direct::PIECE, out, scratch);
        }
    }
}

/// `len` values of `space` that start on a cache line, with any contents. A vector that lies on two lines loads twice.
fn aligned(space: &mut Vec<f32>, len: usize) -> &mut [f32] {
    space.resize(space.len().max(len + LINE), 0.0);
    let start = first_line(space);
    &mut space[start..start + len]
}

const LINE: usize = 16;

fn first_line(values: &[f32]) -> usize {
    values.as_ptr().addr().wrapping_neg() / 4 % LINE
}
