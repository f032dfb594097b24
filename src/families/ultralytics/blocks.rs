//! The modules that only these families' descriptions name.

use super::options::SCALE;
use crate::families::arguments::Arguments;
use crate::families::blocks::{Inner, pool_size};
use crate::families::layers::{Layers, Make, Maker};
use crate::net::activation::Activation;
use crate::net::builder::{Built, Name};
use crate::net::graph::{Attention, NodeId, Op, Window};

pub const MODULES: [Maker; 4] = [
    ("C2f", Make::Repeating(c2f_layer)),
    ("C3k2", Make::Repeating(c3k2)),
    ("C2PSA", Make::Repeating(c2psa)),
    ("SPPF", Make::Single(sppf)),
];

/// `widths` are those of each piece and of the output.
fn c2f(
    layers: &mut Layers,
    name: &Name,
    x: NodeId,
    [half, channels]: [usize; 2],
    repeats: usize,
    inner: Inner,
) -> Built {
    let mut pieces = vec![layers.conv(&name.child("cv1"), x, 2 * half, 1)?];
    let mut last = layers.net.slice(name, pieces[0], half, half)?;
    for at in 0..repeats {
        last = inner(layers, &name.child(&format!("m.{at}")), last)?;
        pieces.push(last);
    }
    let joined = layers.net.concat(name, pieces)?;
    layers.conv(&name.child("cv2"), joined, channels, 1)
}

fn c2f_layer(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    let (shortcut, widths) = layers.block_arguments(arguments, false)?;
    layers.expect(name, &["C2f"], &[]);
    c2f(layers, name, x, widths, repeats, &|layers, name, x| layers.bottleneck(name, x, 3, [widths[0]; 2], shortcut))
}

fn c3k2(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    let channels = layers.scaled_channels(arguments)?;
    let is_large = layers.spec.options.get(SCALE).is_some_and(|size| ["m", "l", "x"].iter().any(|it| size == it));
    let is_deep = arguments.switch("c3k", false)? || is_large;
    let half = (channels as f64 * arguments.expansion()?) as usize;
    let attends = arguments.switch("the attention", false)?;
    layers.expect(name, &["C3k2"], &[]);
    c2f(layers, name, x, [half, channels], repeats, &|layers, name, x| {
        if attends {
            let x = layers.bottleneck(&name.member(0), x, 3, [half / 2, half], true)?;
            psa_block(layers, &name.member(1), x)
        } else if is_deep {
            layers.expect(name, &["C3k"], &[]);
            layers
                .c3(name, x, [half / 2, half], 2, &|layers, name, x| layers.bottleneck(name, x, 3, [half / 2; 2], true))
        } else {
            layers.bottleneck(name, x, 3, [half / 2, half], true)
        }
    })
}

fn c2psa(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    let channels = layers.scaled_channels(arguments)?;
    let half = (channels as f64 * arguments.expansion()?) as usize;
    layers.expect(name, &["C2PSA"], &[]);
    let both = layers.conv(&name.child("cv1"), x, 2 * half, 1)?;
    let (kept, second) = (layers.net.slice(name, both, 0, half)?, layers.net.slice(name, both, half, half)?);
    let attended = layers.sequence(&name.child("m"), second, repeats, &psa_block)?;
    let joined = layers.net.concat(name, vec![kept, attended])?;
    layers.conv(&name.child("cv2"), joined, channels, 1)
}

/// A 1 x 1 `Conv` without an activation.
fn linear(layers: &mut Layers, name: &Name, x: NodeId, channels: usize) -> Built {
    layers.conv_with(name, x, channels, Window::new(1, 1), Some(Activation::Identity))
}

fn psa_block(layers: &mut Layers, name: &Name, x: NodeId) -> Built {
    let width = layers.net.channels(x);
    layers.expect(name, &["PSABlock"], &[("add", 1.0)]);
    let attended = attention(layers, &name.child("attn"), x)?;
    let x = layers.net.add(name, x, attended)?;
    let wide = layers.conv(&name.child("ffn").member(0), x, 2 * width, 1)?;
    let narrow = linear(layers, &name.child("ffn").member(1), wide, width)?;
    layers.net.add(name, x, narrow)
}

fn attention(layers: &mut Layers, name: &Name, x: NodeId) -> Built {
    let width = layers.net.channels(x);
    let heads = (width / 64).max(1);
    let sizes = Attention { heads, key: width / heads / 2, value: width / heads };
    if !width.is_multiple_of(heads) || sizes.key == 0 {
        return Err(format!("its attention cannot share {width} channels among {heads} heads; change its width"));
    }
    let numbers = [("num_heads", heads), ("key_dim", sizes.key), ("head_dim", sizes.value)];
    layers.expect(name, &["Attention"], &numbers.map(|(key, value)| (key, value as f64)));
    let qkv = linear(layers, &name.child("qkv"), x, heads * (2 * sizes.key + sizes.value))?;
    let mixed = layers.net.push(name, Op::Attention(sizes), vec![qkv], width)?;
    let values = (0..heads).map(|head| layers.net.slice(name, qkv, sizes.starts(head)[2], sizes.value));
    let values = values.collect::<Result<_, _>>()?;
    let values = layers.net.concat(name, values)?;
    let positions = layers.depthwise(&name.child("pe"), values, 3, Some(Activation::Identity))?;
    let sum = layers.net.add(name, mixed, positions)?;
    linear(layers, &name.child("proj"), sum, width)
}

/// With a shortcut, as in YOLO26, its first convolution has no activation.
fn sppf(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, size) = (layers.scaled_channels(arguments)?, pool_size(arguments, 5)?);
    let pools = arguments.count("the number of pools", 1..=8)?.unwrap_or(3);
    let shortcut = arguments.switch("the shortcut", false)?;
    let adds = shortcut && layers.net.channels(x) == channels;
    layers.expect(name, &["SPPF"], &[("add", adds.into()), ("n", pools as f64)]);
    let pooled = layers.sppf(name, x, channels, [size, pools], shortcut.then_some(Activation::Identity))?;
    if adds { layers.net.add(name, x, pooled) } else { Ok(pooled) }
}
