//! The modules that only YOLOv7's descriptions name.

use crate::families::arguments::Arguments;
use crate::families::blocks::{padded_window, pool_size, pool_sizes};
use crate::families::layers::{Layers, Make, Maker};
use crate::net::activation::Activation;
use crate::net::builder::{Built, Name};
use crate::net::graph::{NodeId, Pool, Window};

pub const MODULES: [Maker; 4] = [
    ("MP", Make::Single(halving_pool)),
    ("SP", Make::Single(centred_pool)),
    ("SPPCSPC", Make::Repeating(sppcspc)),
    ("RepConv", Make::Single(rep_conv)),
];

fn halving_pool(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    arguments.count("the pool size", 2..=2)?;
    layers.expect(name, &["MP"], &[]);
    layers.max_pool(&name.child("m"), x, Pool::Halving)
}

fn centred_pool(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let size = pool_size(arguments, 3)?;
    arguments.one("a stride of")?;
    layers.expect(name, &["SP"], &[]);
    layers.max_pool(&name.child("m"), x, Pool::Centred(size))
}

/// It takes a repeat count and a shortcut, and has no use for either.
fn sppcspc(layers: &mut Layers, name: &Name, x: NodeId, _: usize, arguments: &mut Arguments) -> Built {
    let (_, [half, channels]) = layers.block_arguments(arguments, false)?;
    let sizes = pool_sizes(arguments)?;
    layers.expect(name, &["SPPCSPC"], &[]);
    let convolved = |layers: &mut Layers, x: NodeId, stages: &[(&str, usize)]| {
        stages.iter().try_fold(x, |x, &(stage, kernel)| layers.conv(&name.child(stage), x, 2 * half, kernel))
    };
    let deep = convolved(layers, x, &[("cv1", 1), ("cv3", 3), ("cv4", 1)])?;
    let pooled = layers.pyramid(name, deep, &sizes)?;
    let halves = vec![convolved(layers, pooled, &[("cv5", 1), ("cv6", 3)])?, convolved(layers, x, &[("cv2", 1)])?];
    let joined = layers.net.concat(name, halves)?;
    layers.conv(&name.child("cv7"), joined, channels, 1)
}

/// Its branches train apart, and `net::fold` sums them for inference.
fn rep_conv(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, window) = (layers.scaled_channels(arguments)?, padded_window(arguments, 3)?);
    if window.kernel != 3 {
        return Err(format!("the kernel size is {}; use 3", window.kernel));
    }
    arguments.one("a group count of")?;
    let activation = arguments.dilation_and_activation()?.or(Some(Activation::Silu));
    layers.expect(name, &["RepConv"], &[]);
    let mut branch = |branch: &str, window: Window| {
        let product = layers.conv2d(&name.child(branch).member(0), x, channels, window)?;
        layers.norm(&name.child(branch).member(1), product)
    };
    let (dense, point) = (branch("rbr_dense", window)?, branch("rbr_1x1", Window::new(1, window.stride))?);
    let mut sum = layers.net.add(name, dense, point)?;
    if window.stride == 1 && layers.net.channels(x) == channels {
        let identity = layers.norm(&name.child("rbr_identity"), x)?;
        sum = layers.net.add(name, sum, identity)?;
    }
    layers.activate(&name.child("act"), sum, activation)
}
