//! The modules that several families have, and the pieces that all are made of.

use serde_yaml::Value;

use super::arguments::{Arguments, count, show};
use super::layers::{Layers, Make, Maker};
use crate::net::activation::Activation;
use crate::net::builder::{Built, MAX_CHANNELS, Name, Problem};
use crate::net::graph::{BN_EPSILON, NodeId, Op, Pool, Window};

pub const MAX_KERNEL: usize = 15;
const MAX_POOL: usize = 31;

pub const MODULES: [Maker; 6] = [
    ("Conv", Make::Single(conv_layer)),
    ("C3", Make::Repeating(c3_layer)),
    ("Bottleneck", Make::Single(bottleneck_layer)),
    ("SPP", Make::Single(spp_layer)),
    ("Concat", Make::Joining(concat_layer)),
    ("nn.Upsample", Make::Single(upsample_layer)),
];

/// Builds one of the blocks inside a larger one.
pub type Inner<'a> = &'a dyn Fn(&mut Layers, &Name, NodeId) -> Built;

/// The pieces.
impl Layers<'_> {
    /// `nn.Conv2d` without a bias.
    pub fn conv2d(&mut self, name: &Name, x: NodeId, channels: usize, window: Window) -> Built {
        self.expect_conv2d(name, window, 1, false);
        self.net.conv(name, x, channels, window)
    }

    pub fn expect_conv2d(&mut self, name: &Name, Window { kernel, stride, pad }: Window, groups: usize, bias: bool) {
        let numbers =
            [("kernel_size", kernel), ("stride", stride), ("padding", pad), ("dilation", 1), ("groups", groups)];
        let numbers = numbers.into_iter().chain([("bias", bias.into())]).map(|(key, value)| (key, value as f64));
        self.expect(name, &["Conv2d"], &Vec::from_iter(numbers));
    }

    pub fn norm(&mut self, name: &Name, x: NodeId) -> Built {
        self.expect(name, &["BatchNorm2d", "SyncBatchNorm"], &[("eps", BN_EPSILON.into())]);
        self.net.norm(name, x, self.is_probed)
    }

    /// `Conv`: a convolution, BatchNorm, and the `activation` or else the model's usual one.
    pub fn conv_with(
        &mut self,
        name: &Name,
        x: NodeId,
        channels: usize,
        window: Window,
        activation: Option<Activation>,
    ) -> Built {
        self.expect(name, &["Conv"], &[]);
        let x = self.conv2d(&name.child("conv"), x, channels, window)?;
        let x = self.norm(&name.child("bn"), x)?;
        self.activate(&name.child("act"), x, activation)
    }

    /// At stride 1, with the usual activation.
    pub fn conv(&mut self, name: &Name, x: NodeId, channels: usize, kernel: usize) -> Built {
        self.conv_with(name, x, channels, Window::new(kernel, 1), None)
    }

    /// A `Conv` with one filter per channel.
    pub fn depthwise(&mut self, name: &Name, x: NodeId, kernel: usize, activation: Option<Activation>) -> Built {
        self.expect(name, &["Conv", "DWConv"], &[]);
        self.expect_conv2d(&name.child("conv"), Window::new(kernel, 1), self.net.channels(x), false);
        let x = self.net.depthwise(&name.child("conv"), x, kernel)?;
        let x = self.norm(&name.child("bn"), x)?;
        self.activate(&name.child("act"), x, activation)
    }

    /// `nn.MaxPool2d`.
    pub fn max_pool(&mut self, name: &Name, x: NodeId, pool: Pool) -> Built {
        let (kernel, stride, pad) = match pool {
            Pool::Centred(kernel) if kernel % 2 == 0 => {
                return Err(format!("the pool size {kernel} is even; use an odd one"));
            }
            Pool::Centred(kernel) => (kernel, 1, kernel / 2),
            Pool::Halving => (2, 2, 0),
            Pool::ZeroPadded => (2, 1, 0),
        };
        let numbers = [("kernel_size", kernel), ("stride", stride), ("padding", pad), ("dilation", 1)];
        self.expect(name, &["MaxPool2d"], &numbers.map(|(key, value)| (key, value as f64)));
        self.net.apply(name, Op::MaxPool(pool), x)
    }

    /// `widths` are those of its two convolutions, of which the second is 3 x 3.
    pub fn bottleneck(
        &mut self,
        name: &Name,
        x: NodeId,
        first_kernel: usize,
        widths: [usize; 2],
        shortcut: bool,
    ) -> Built {
        let adds = shortcut && self.net.channels(x) == widths[1];
        self.expect(name, &["Bottleneck"], &[("add", adds.into())]);
        let narrow = self.conv(&name.child("cv1"), x, widths[0], first_kernel)?;
        let wide = self.conv(&name.child("cv2"), narrow, widths[1], 3)?;
        if adds { self.net.add(name, x, wide) } else { Ok(wide) }
    }

    /// A `Sequential` of `repeats` blocks.
    pub fn sequence(&mut self, name: &Name, x: NodeId, repeats: usize, inner: Inner) -> Built {
        (0..repeats).try_fold(x, |x, at| inner(self, &name.member(at), x))
    }

    /// `C3` and its kin. `widths` are those inside and of the output.
    pub fn c3(
        &mut self,
        name: &Name,
        x: NodeId,
        [hidden, channels]: [usize; 2],
        repeats: usize,
        inner: Inner,
    ) -> Built {
        let deep = self.conv(&name.child("cv1"), x, hidden, 1)?;
        let deep = self.sequence(&name.child("m"), deep, repeats, inner)?;
        let shallow = self.conv(&name.child("cv2"), x, hidden, 1)?;
        let joined = self.net.concat(name, vec![deep, shallow])?;
        self.conv(&name.child("cv3"), joined, channels, 1)
    }

    /// `SPPF`, which calls one pool again and again. Its first convolution has the `activation`.
    pub fn sppf(
        &mut self,
        name: &Name,
        x: NodeId,
        channels: usize,
        [size, pools]: [usize; 2],
        activation: Option<Activation>,
    ) -> Built {
        let mut parts =
            vec![self.conv_with(&name.child("cv1"), x, self.net.channels(x) / 2, Window::new(1, 1), activation)?];
        for call in 0..pools {
            let scope = name.child(&if call == 0 { "m".into() } else { format!("m_{call}") }).scope;
            parts.push(self.max_pool(&Name { scope, ..name.child("m") }, parts[call], Pool::Centred(size))?);
        }
        let joined = self.net.concat(name, parts)?;
        self.conv(&name.child("cv2"), joined, channels, 1)
    }

    /// The input joined with its pools, which are the list `m`.
    pub fn pyramid(&mut self, name: &Name, x: NodeId, sizes: &[usize]) -> Built {
        let mut parts = vec![x];
        for (index, &size) in sizes.iter().enumerate() {
            parts.push(self.max_pool(&name.child(&format!("m.{index}")), x, Pool::Centred(size))?);
        }
        self.net.concat(name, parts)
    }

    /// What Bottleneck and C3 share: the shortcut, and the channels inside and of the output.
    pub fn block_arguments(&self, arguments: &mut Arguments, shortcut: bool) -> Result<(bool, [usize; 2]), Problem> {
        let channels = self.scaled_channels(arguments)?;
        let shortcut = arguments.switch("the shortcut", shortcut)?;
        arguments.one("a group count of")?;
        Ok((shortcut, [(channels as f64 * arguments.expansion()?) as usize, channels]))
    }
}

/// Reads a kernel size and a stride.
pub fn window(arguments: &mut Arguments, usual_kernel: usize) -> Result<Window, Problem> {
    let kernel = arguments.square("the kernel size", 1..=MAX_KERNEL)?.unwrap_or(usual_kernel);
    let stride = arguments.square("the stride", 1..=2)?.unwrap_or(1);
    if stride == 1 && kernel % 2 == 0 {
        return Err(format!("the even kernel size {kernel} changes the image's size at stride 1; use an odd one"));
    }
    Ok(Window::new(kernel, stride))
}

/// Reads a kernel size, a stride and a padding.
pub fn padded_window(arguments: &mut Arguments, usual_kernel: usize) -> Result<Window, Problem> {
    let window = window(arguments, usual_kernel)?;
    match arguments.square("the padding", 0..=MAX_KERNEL)?.unwrap_or(window.kernel / 2) {
        pad if pad == window.pad => Ok(window),
        pad => Err(format!("the padding {pad} changes the image's size; use {}", window.pad)),
    }
}

pub fn pool_size(arguments: &mut Arguments, usual: usize) -> Result<usize, Problem> {
    Ok(arguments.count("the pool size", 1..=MAX_POOL)?.unwrap_or(usual))
}

pub fn pool_sizes(arguments: &mut Arguments) -> Result<Vec<usize>, Problem> {
    match arguments.take() {
        None => Ok(vec![5, 9, 13]),
        Some(Value::Sequence(sizes)) => sizes.iter().map(|size| count(size, "the pool size", 1..=MAX_POOL)).collect(),
        Some(other) => Err(format!("the pool sizes are {}; use a list: [5, 9, 13]", show(other))),
    }
}

fn conv_layer(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, window) = (layers.scaled_channels(arguments)?, padded_window(arguments, 1)?);
    let groups = arguments.count("the group count", 1..=MAX_CHANNELS)?.unwrap_or(1);
    let activation = arguments.dilation_and_activation()?;
    match groups {
        1 => layers.conv_with(name, x, channels, window, activation),
        _ if [channels, layers.net.channels(x), window.stride] == [groups, groups, 1] => {
            layers.depthwise(name, x, window.kernel, activation)
        }
        _ => Err(format!("a group count of {groups} is not supported; use 1, or at stride 1 one group per channel")),
    }
}

fn bottleneck_layer(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (shortcut, widths) = layers.block_arguments(arguments, true)?;
    layers.bottleneck(name, x, 1, widths, shortcut)
}

fn c3_layer(layers: &mut Layers, name: &Name, x: NodeId, repeats: usize, arguments: &mut Arguments) -> Built {
    let (shortcut, widths) = layers.block_arguments(arguments, true)?;
    layers.expect(name, &["C3"], &[]);
    layers.c3(name, x, widths, repeats, &|layers, name, x| layers.bottleneck(name, x, 1, [widths[0]; 2], shortcut))
}

fn spp_layer(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (channels, sizes) = (layers.scaled_channels(arguments)?, pool_sizes(arguments)?);
    layers.expect(name, &["SPP"], &[]);
    let narrow = layers.conv(&name.child("cv1"), x, layers.net.channels(x) / 2, 1)?;
    let joined = layers.pyramid(name, narrow, &sizes)?;
    layers.conv(&name.child("cv2"), joined, channels, 1)
}

fn concat_layer(layers: &mut Layers, name: &Name, inputs: &[NodeId], arguments: &mut Arguments) -> Built {
    arguments.one("joining along dimension")?;
    layers.expect(name, &["Concat"], &[("d", 1.0)]);
    layers.net.concat(name, inputs.into())
}

fn upsample_layer(layers: &mut Layers, name: &Name, x: NodeId, arguments: &mut Arguments) -> Built {
    let (size, factor) = (arguments.take(), arguments.take().and_then(Value::as_u64));
    let nearest = arguments.take().is_none_or(|mode| show(mode).trim_matches(['\'', '"']) == "nearest");
    match factor {
        Some(factor @ (2 | 4 | 8)) if size.is_none() && nearest => {
            layers.expect(name, &["Upsample"], &[("scale_factor", factor as f64)]);
            (0..factor.ilog2()).try_fold(x, |x, _| layers.net.apply(name, Op::Upsample, x))
        }
        _ => Err("only nearest-neighbour by 2, 4 or 8 is supported; use [None, 2, nearest]".into()),
    }
}
