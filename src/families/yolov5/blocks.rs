//! The modules that only YOLOv5's descriptions name.

use std::sync::Arc;

use serde_yaml::Value;

use super::head::AnchorHead;
use crate::families::arguments::Arguments;
use crate::families::blocks::{padded_window, pool_size, window};
use crate::families::layers::{Layers, Make, Maker};
use crate::net::activation::Activation;
use crate::net::builder::{Built, Name};
use crate::net::graph::{NodeId, Pool, Window};

pub const MODULES: [Maker; 8] = [
    ("SPPF", Make::Single(sppf)),
    ("Focus", Make::Single(focus)),
    ("BottleneckCSP", Make::Repeating(bottleneck_csp)),
    ("GhostConv", Make::Single(ghost_conv_layer)),
    ("C3Ghost", Make::Repeating(c3_ghost)),
    ("nn.MaxPool2d", Make::Single(max_pool)),
    ("nn.ZeroPad2d", Make::Single(zero_pad)),
    ("Detect", Make::Joining(detect)),
];

fn sppf(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, size) = (layers.scaled_channels(arguments)?, pool_size(arguments, 5)?);
    layers.expect(name, &["SPPF"], &[]);
    layers.sppf(name, x, channels, [size, 3], None)
}

fn focus(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    if layers.net.graph.nodes.len() > 1 {
        return Err("it is supported only on the image itself; make it the first layer".into());
    }
    let (channels, window) = (layers.scaled_channels(arguments)?, padded_window(arguments, 1)?);
    layers.expect(name, &["Focus"], &[]);
    layers.net.stack_input();
    layers.conv_with(&name.child("conv"), x, channels, window, None)
}

fn bottleneck_csp(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    let ((shortcut, [hidden, channels]), point) = (layers.block_arguments(arguments, true)?, Window::new(1, 1));
    layers.expect(name, &["BottleneckCSP"], &[]);
    let deep = layers.conv(&name.child("cv1"), x, hidden, 1)?;
    let deep = layers
        .sequence(&name.child("m"), deep, repeats, &|it, name, x| it.bottleneck(name, x, 1, [hidden; 2], shortcut))?;
    let halves = vec![
        layers.conv2d(&name.child("cv3"), deep, hidden, point)?,
        layers.conv2d(&name.child("cv2"), x, hidden, point)?,
    ];
    let joined = layers.net.concat(name, halves)?;
    let normalised = layers.norm(&name.child("bn"), joined)?;
    let activated = layers.activate(&name.child("act"), normalised, Some(Activation::Silu))?;
    layers.conv(&name.child("cv4"), activated, channels, 1)
}

fn ghost_conv(
    layers: &mut Layers,
    name: &Name,
    x: NodeId,
    channels: usize,
    window: Window,
    then: Option<Activation>,
) -> Built {
    layers.expect(name, &["GhostConv"], &[]);
    let first = layers.conv_with(&name.child("cv1"), x, channels / 2, window, then)?;
    let second = layers.depthwise(&name.child("cv2"), first, 5, then)?;
    layers.net.concat(name, vec![first, second])
}

fn ghost_conv_layer(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, window) = (layers.scaled_channels(arguments)?, window(arguments, 1)?);
    ghost_conv(layers, name, x, channels, window, None)
}

fn c3_ghost(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    // Its blocks add their input whatever the shortcut says.
    let ((_, widths), point) = (layers.block_arguments(arguments, true)?, Window::new(1, 1));
    layers.expect(name, &["C3Ghost"], &[]);
    layers.c3(name, x, widths, repeats, &|layers, name, x| {
        layers.expect(name, &["GhostBottleneck"], &[]);
        let narrow = ghost_conv(layers, &name.child("conv").member(0), x, widths[0] / 2, point, None)?;
        let wide =
            ghost_conv(layers, &name.child("conv").member(2), narrow, widths[0], point, Some(Activation::Identity))?;
        layers.net.add(name, x, wide)
    })
}

/// Whether the row is YOLOv3-tiny's padding, or the pool after it.
fn row_is(layers: &Layers, layer: Option<usize>, module: &str) -> bool {
    layer.and_then(|layer| layers.spec.rows().nth(layer)).is_some_and(|row| row.2 == module && row.1 == 1)
}

/// The pool after it does the padding.
fn zero_pad(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    if arguments.take() != Some(&Value::from(vec![0, 1, 0, 1]))
        || !row_is(layers, Some(layers.net.layer + 1), "nn.MaxPool2d")
    {
        return Err("it is supported only as [[0, 1, 0, 1]], just before nn.MaxPool2d [2, 1, 0]".into());
    }
    layers.expect(name, &["ZeroPad2d"], &[]);
    Ok(x)
}

fn max_pool(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let size = pool_size(arguments, 2)?;
    let stride = arguments.count("the stride", 1..=2)?.unwrap_or(size);
    let pad = arguments.count("the padding", 0..=size)?.unwrap_or(0);
    let source = usize::try_from(layers.sources[layers.net.layer][0]).ok();
    let pool = match (size, stride, pad, row_is(layers, source, "nn.ZeroPad2d")) {
        (2, 2, 0, false) => Pool::Halving,
        (2, 1, 0, true) => Pool::ZeroPadded,
        (_, 1, _, false) if 2 * pad + 1 == size => Pool::Centred(size),
        _ => return Err("use [2, 2, 0], an odd size that keeps the image's, or [2, 1, 0] after nn.ZeroPad2d".into()),
    };
    layers.max_pool(name, x, pool)
}

fn detect(layers: &mut Layers, name: &Name, inputs: &[NodeId], arguments: &mut Arguments) -> Built {
    layers.expect(name, &["Detect"], &[]);
    let head = AnchorHead::begin(layers, name, inputs, arguments)?;
    for (level, &x) in inputs.iter().enumerate() {
        let logits = head.logits(layers, name, level, x, 0.99999)?;
        layers.net.graph.outputs.push(logits);
    }
    layers.head = Some(Arc::new(head));
    Ok(inputs[0])
}
