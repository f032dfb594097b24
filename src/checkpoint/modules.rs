//! Compares the modules that are pickled in a `.pt` file with those that the rows of its description stand for.
//!
//! People change YOLOv5's Python code and keep its YAML. The weights of such a model still fit, so only the modules'
//! classes and attributes tell that it computes something else. Channel counts are left to the check of the weights'
//! shapes, and rows that we cannot build to the builder, which names them.

use serde_yaml::Value;

use super::pickle::{Node, Scalar};
use crate::families::{Inputs, Row, Spec};
use crate::net::graph::BN_EPSILON;

/// The error says which module differs, and how.
type Checked = Result<(), String>;

/// `model` is the module that carries the description.
pub fn compare(model: Node, spec: &Spec) -> Checked {
    // A file without layers has no weights for them either, and is refused for that.
    let Some(layers) = model.get("_modules").and_then(|children| children.get("model")) else { return Ok(()) };
    let layers = Module { node: layers, name: "model".into() };
    let rows: Vec<&Row> = spec.backbone.iter().chain(&spec.head).collect();
    let compared = layers.list(rows.len(), &|index, layer| layer.layer(index, rows[index], spec));
    compared.map_err(|difference| {
        format!(
            "{difference}. The model was made with changed or older code, and would give wrong results here; use \
             weights from YOLOv5 v6.0 or later as it is released, or train anew with --weights '' and --cfg"
        )
    })
}

struct Module<'a> {
    node: Node<'a>,
    /// As in the state dict: `model.2.m.0`.
    name: String,
}

/// What each kind of module must be.
impl Module<'_> {
    fn layer(&self, index: usize, Row(inputs, repeats, kind, arguments): &Row, spec: &Spec) -> Checked {
        self.reads(index, inputs)?;
        let repeats = match *repeats {
            many @ 2.. => ((many as f64 * spec.depth_multiple).round_ties_even() as usize).max(1),
            _ => 1,
        };
        let arguments = Arguments(arguments);
        match kind.as_str() {
            "C3" => self.c3(repeats, arguments.switch(1)),
            "Detect" => self.detect(inputs),
            "Concat" => self.is("Concat", &[]).and_then(|()| self.has(&[("d", 1.0)])),
            "Conv" | "Bottleneck" | "SPP" | "SPPF" | "nn.Upsample" if repeats > 1 => {
                self.class(&["Sequential"])?;
                self.list(repeats, &|_, module| module.single(kind, &arguments))
            }
            _ => self.single(kind, &arguments),
        }
    }

    fn single(&self, kind: &str, arguments: &Arguments) -> Checked {
        match kind {
            "Conv" => {
                let kernel = arguments.number(1).unwrap_or(1.0);
                let padding = arguments.number(3).unwrap_or((kernel / 2.0).floor());
                self.conv(kernel, arguments.number(2).unwrap_or(1.0), padding)
            }
            "Bottleneck" => self.bottleneck(arguments.switch(1)),
            "SPPF" => {
                self.pyramid("SPPF")?;
                self.child("m")?.pool(arguments.number(1).unwrap_or(5.0))
            }
            "SPP" => {
                self.pyramid("SPP")?;
                let given = arguments.0.get(1).and_then(Value::as_sequence);
                let sizes =
                    given.map_or(vec![5.0, 9.0, 13.0], |sizes| sizes.iter().filter_map(Value::as_f64).collect());
                self.child("m")?.list(sizes.len(), &|index, pool| pool.pool(sizes[index]))
            }
            "nn.Upsample" => {
                self.is("Upsample", &[])?;
                self.has_text("mode", "nearest")?;
                self.has(&[("scale_factor", arguments.number(1).unwrap_or(2.0))])
            }
            _ => Ok(()),
        }
    }

    fn conv(&self, kernel: f64, stride: f64, padding: f64) -> Checked {
        self.is("Conv", &["conv", "bn", "act"])?;
        let conv = self.child("conv")?;
        conv.conv2d(kernel, stride, padding)?;
        // A fused model has no BatchNorm. The check of the weights says so, and what to do.
        if let Ok(norm) = self.child("bn") {
            norm.class(&["BatchNorm2d", "SyncBatchNorm"])?;
            norm.has(&[("eps", BN_EPSILON.into())])?;
            if conv.node.get("_parameters").and_then(|parameters| parameters.get("bias")).is_some() {
                return Err(format!("{} has a bias, but none by the file's description", conv.name));
            }
        }
        self.child("act")?.is("SiLU", &[])
    }

    fn conv2d(&self, kernel: f64, stride: f64, padding: f64) -> Checked {
        self.is("Conv2d", &[])?;
        self.has_text("padding_mode", "zeros")?;
        self.has(&[
            ("kernel_size", kernel),
            ("stride", stride),
            ("padding", padding),
            ("dilation", 1.0),
            ("groups", 1.0),
        ])
    }

    fn pointwise(&self, names: &[&str]) -> Checked {
        names.iter().try_for_each(|name| self.child(name)?.conv(1.0, 1.0, 0.0))
    }

    fn bottleneck(&self, shortcut: bool) -> Checked {
        self.is("Bottleneck", &["cv1", "cv2"])?;
        self.pointwise(&["cv1"])?;
        self.child("cv2")?.conv(3.0, 1.0, 1.0)?;
        let channels = |name, side| self.child(name).ok()?.child("conv").ok()?.node.get(side)?.count();
        let adds = shortcut && channels("cv1", "in_channels") == channels("cv2", "out_channels");
        self.has(&[("add", adds.into())])
    }

    fn c3(&self, repeats: usize, shortcut: bool) -> Checked {
        self.is("C3", &["cv1", "cv2", "cv3", "m"])?;
        self.pointwise(&["cv1", "cv2", "cv3"])?;
        let blocks = self.child("m")?;
        blocks.class(&["Sequential"])?;
        blocks.list(repeats, &|_, block| block.bottleneck(shortcut))
    }

    fn pyramid(&self, class: &str) -> Checked {
        self.is(class, &["cv1", "cv2", "m"])?;
        self.pointwise(&["cv1", "cv2"])
    }

    fn pool(&self, kernel: f64) -> Checked {
        self.is("MaxPool2d", &[])?;
        self.has(&[("kernel_size", kernel), ("stride", 1.0), ("padding", (kernel / 2.0).floor()), ("dilation", 1.0)])
    }

    fn detect(&self, inputs: &Inputs) -> Checked {
        self.is("Detect", &["m"])?;
        self.child("m")?.list(numbers(inputs).len(), &|_, head| head.conv2d(1.0, 1.0, 0.0))
    }

    /// Whether the layer takes its inputs from the layers that its row names.
    fn reads(&self, index: usize, inputs: &Inputs) -> Checked {
        let Some(found) = self.node.get("f").and_then(numbers_in) else { return Ok(()) };
        let resolve = |from: f64| if from < 0.0 { index as f64 + from } else { from };
        let found: Vec<f64> = found.into_iter().map(resolve).collect();
        let wanted: Vec<f64> = numbers(inputs).iter().map(|&from| resolve(from as f64)).collect();
        match found == wanted {
            true => Ok(()),
            false => Err(self.differs(&format!("reads the layers {}", listed(&found)), &listed(&wanted))),
        }
    }
}

/// What can be asked of any module.
impl<'a> Module<'a> {
    fn differs(&self, found: &str, wanted: &str) -> String {
        format!("{} {found}, but {wanted} by the file's description", self.name)
    }

    fn class_name(&self) -> &'a str {
        let class = self.node.call().and_then(|(class, _)| class.global());
        class.map_or("something unknown", |(_, name)| name)
    }

    /// Only a class's own name counts, since forks move the files that define them.
    fn class(&self, wanted: &[&str]) -> Checked {
        match self.class_name() {
            found if wanted.contains(&found) => Ok(()),
            found => Err(self.differs(&format!("is {found}"), wanted[0])),
        }
    }

    /// Whether it is of this class, with no children but these.
    fn is(&self, class: &str, children: &[&str]) -> Checked {
        self.class(&[class])?;
        match self.children().into_iter().find(|(key, _)| !children.contains(key)) {
            Some((_, extra)) => Err(extra.differs(&format!("is {}", extra.class_name()), "absent")),
            None => Ok(()),
        }
    }

    /// Checks each member of a `Sequential` or a `ModuleList`, which must have `count`.
    fn list(&self, count: usize, check: &dyn Fn(usize, &Module) -> Checked) -> Checked {
        let members = self.children();
        members.iter().take(count).enumerate().try_for_each(|(index, (_, member))| check(index, member))?;
        match members.get(count) {
            Some((_, extra)) => Err(extra.differs(&format!("is {}", extra.class_name()), "absent")),
            None if members.len() < count => {
                Err(self.differs(&format!("has {} modules", members.len()), &count.to_string()))
            }
            None => Ok(()),
        }
    }

    fn children(&self) -> Vec<(&'a str, Self)> {
        let entries = self.node.get("_modules").and_then(Node::entries).into_iter().flatten();
        let child = |(key, node): (Node<'a>, Node<'a>)| {
            let key = key.text().filter(|_| !node.is_none())?;
            Some((key, Self { node, name: format!("{}.{key}", self.name) }))
        };
        entries.filter_map(child).collect()
    }

    fn child(&self, key: &str) -> Result<Self, String> {
        let found = self.children().into_iter().find(|(name, _)| *name == key);
        found.map(|(_, child)| child).ok_or_else(|| self.differs(&format!("has no `{key}`"), "has one"))
    }

    /// Whether each attribute is this number, on both axes. Older PyTorch lacks some, which then have their default.
    fn has(&self, attributes: &[(&str, f64)]) -> Checked {
        attributes.iter().try_for_each(|&(key, wanted)| {
            let Some(attribute) = self.node.get(key) else { return Ok(()) };
            match numbers_in(attribute) {
                Some(found) if found.iter().all(|&number| number as f32 == wanted as f32) => Ok(()),
                found => {
                    let found = found.map_or_else(|| attribute.text().unwrap_or("unreadable").into(), |it| listed(&it));
                    Err(self
                        .differs(&format!("({}) has {key} {found}", self.class_name()), &(wanted as f32).to_string()))
                }
            }
        })
    }

    fn has_text(&self, key: &str, wanted: &str) -> Checked {
        match self.node.get(key).and_then(Node::text) {
            Some(found) if found != wanted => {
                Err(self.differs(&format!("({}) has {key} {found}", self.class_name()), wanted))
            }
            _ => Ok(()),
        }
    }
}

/// A number or a boolean, or a tuple of them.
fn numbers_in(node: Node) -> Option<Vec<f64>> {
    let number = |node: Node| match node.scalar()? {
        Scalar::Bool(value) => Some(value.into()),
        Scalar::Int(value) => Some(value as f64),
        Scalar::Float(value) => Some(value),
        Scalar::None | Scalar::Text(_) => None,
    };
    node.items().unwrap_or_else(|| vec![node]).into_iter().map(number).collect()
}

fn listed(numbers: &[f64]) -> String {
    numbers.iter().take(16).map(f64::to_string).collect::<Vec<_>>().join(", ")
}

fn numbers(inputs: &Inputs) -> &[i64] {
    match inputs {
        Inputs::One(from) => std::slice::from_ref(from),
        Inputs::Many(list) => list,
    }
}

/// A row's arguments, by position. The builder refuses those that cannot be read.
struct Arguments<'a>(&'a [Value]);

impl Arguments<'_> {
    /// Of a pair, the first.
    fn number(&self, position: usize) -> Option<f64> {
        let value = self.0.get(position)?;
        value.get(0).unwrap_or(value).as_f64()
    }

    /// On unless it says otherwise.
    fn switch(&self, position: usize) -> bool {
        match self.0.get(position) {
            Some(Value::Bool(on)) => *on,
            Some(Value::String(text)) => !["false", "no", "off"].contains(&text.to_lowercase().as_str()),
            _ => self.number(position) != Some(0.0),
        }
    }
}
