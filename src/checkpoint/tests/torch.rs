//! Writes files as `torch.save` does.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use half::{bf16, f16};

use crate::net::weights::{HostTensor, Weights};

/// The opcodes that leave one object on the stack.
pub type Object = Vec<u8>;

pub fn int(value: i64) -> Object {
    [&[0x8a, 8], &value.to_le_bytes()[..]].concat()
}

pub fn text(value: &str) -> Object {
    [b"X", &(value.len() as u32).to_le_bytes()[..], value.as_bytes()].concat()
}

pub fn list(items: impl IntoIterator<Item = Object>) -> Object {
    [b"](".to_vec(), items.into_iter().flatten().collect(), b"e".to_vec()].concat()
}

pub fn tuple(items: impl IntoIterator<Item = Object>) -> Object {
    [b"(".to_vec(), items.into_iter().flatten().collect(), b"t".to_vec()].concat()
}

pub fn dict<'a>(entries: impl IntoIterator<Item = (&'a str, Object)>) -> Object {
    let entries = entries.into_iter().flat_map(|(key, value)| [text(key), value]).flatten();
    [b"}(".to_vec(), entries.collect(), b"u".to_vec()].concat()
}

pub fn call(module: &str, name: &str, arguments: impl IntoIterator<Item = Object>) -> Object {
    [format!("c{module}\n{name}\n").into_bytes(), tuple(arguments), b"R".to_vec()].concat()
}

pub fn instance<'a>(attributes: impl IntoIterator<Item = (&'a str, Object)>) -> Object {
    instance_of("DetectionModel", attributes)
}

pub fn instance_of<'a>(class: &str, attributes: impl IntoIterator<Item = (&'a str, Object)>) -> Object {
    [format!("cmodels.yolo\n{class}\n)").into_bytes(), vec![0x81], dict(attributes), b"b".to_vec()].concat()
}

/// The modules that the test's description stands for.
const CLASSES: [(&str, &str); 9] = [
    ("model", "Sequential"),
    ("model.0", "Conv"),
    ("model.0.conv", "Conv2d"),
    ("model.0.bn", "BatchNorm2d"),
    ("model.0.act", "SiLU"),
    ("model.1", "Upsample"),
    ("model.2", "Detect"),
    ("model.2.m", "ModuleList"),
    ("model.2.m.0", "Conv2d"),
];

pub fn yaml(value: &serde_yaml::Value) -> Object {
    use serde_yaml::Value;
    match value {
        Value::Number(number) if number.is_f64() => [b"G", &number.as_f64().unwrap().to_be_bytes()[..]].concat(),
        Value::Number(number) => int(number.as_i64().unwrap()),
        Value::String(string) => text(string),
        Value::Sequence(items) => list(items.iter().map(yaml)),
        Value::Mapping(entries) => dict(entries.iter().map(|(key, value)| (key.as_str().unwrap(), yaml(value)))),
        _ => b"N".to_vec(),
    }
}

/// The storages of one file.
pub struct Saver {
    pub class: &'static str,
    storages: Vec<Vec<u8>>,
    /// The class of each module, by its name.
    pub classes: BTreeMap<&'static str, &'static str>,
    /// A module's name, and an attribute to give it.
    pub attributes: Vec<(&'static str, &'static str, Object)>,
}

impl Saver {
    pub fn new(class: &'static str) -> Self {
        Self { class, storages: Vec::new(), classes: CLASSES.into(), attributes: Vec::new() }
    }

    pub fn view(&mut self, storage: &[f32], offset: i64, shape: &[i64], strides: &[i64]) -> Object {
        let narrow = |&value: &f32| match self.class {
            "HalfStorage" => f16::from_f32(value).to_le_bytes().to_vec(),
            "BFloat16Storage" => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let class = format!("ctorch\n{}\n", self.class).into_bytes();
        let key = text(&self.storages.len().to_string());
        let id = [tuple([text("storage"), class, key, text("cuda:0"), int(storage.len() as i64)]), b"Q".to_vec()];
        self.storages.push(storage.iter().flat_map(narrow).collect());
        let counts = |counts: &[i64]| tuple(counts.iter().copied().map(int));
        call(
            "torch._utils",
            "_rebuild_tensor_v2",
            [id.concat(), int(offset), counts(shape), counts(strides), vec![0x89]],
        )
    }

    fn parameter(&mut self, tensor: &HostTensor) -> Object {
        let shape: Vec<_> = tensor.shape.iter().map(|&side| side as i64).collect();
        let strides: Vec<_> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        call("torch._utils", "_rebuild_parameter", [self.view(&tensor.values, 0, &shape, &strides), vec![0x88]])
    }

    /// A module with these entries, and these attributes besides.
    pub fn module(&mut self, weights: &Weights, attributes: Vec<(&str, Object)>) -> Object {
        self.member("", weights, attributes)
    }

    fn member(&mut self, path: &str, weights: &Weights, mut attributes: Vec<(&str, Object)>) -> Object {
        attributes.extend(self.attributes.iter().filter(|it| it.0 == path).map(|it| (it.1, it.2.clone())));
        let mut own = vec![("unused", b"N".to_vec())];
        let mut children = BTreeMap::<&str, Weights>::new();
        for (name, tensor) in weights {
            match name.split_once('.') {
                Some((child, rest)) => drop(children.entry(child).or_default().insert(rest.into(), tensor.clone())),
                None => own.push((name, self.parameter(tensor))),
            }
        }
        for (parent, child) in self.classes.keys().filter_map(|name| name.rsplit_once('.')) {
            if parent == path {
                children.entry(child).or_default();
            }
        }
        let below = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
        let children =
            dict(children.iter().map(|(name, weights)| (*name, self.member(&below(name), weights, Vec::new()))));
        let ordered = [call("collections", "OrderedDict", []), children[1..].to_vec()].concat();
        let class = self.classes.get(path).unwrap_or(&"DetectionModel");
        instance_of(class, [("_parameters", dict(own)), ("_modules", ordered)].into_iter().chain(attributes))
    }

    /// A model with the test's description.
    pub fn model(&mut self, weights: &Weights, mut attributes: Vec<(&str, Object)>) -> Object {
        attributes.insert(0, ("yaml", yaml(&serde_yaml::from_str(super::SPEC).unwrap())));
        self.module(weights, attributes)
    }

    pub fn file(&self, root: &[u8]) -> Vec<u8> {
        self.file_of_pickle(&[b"\x80\x02", root, b"."].concat(), zip::CompressionMethod::Stored)
    }

    pub fn file_of_pickle(&self, pickle: &[u8], method: zip::CompressionMethod) -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let storages = self.storages.iter().enumerate().map(|(key, bytes)| (format!("best/data/{key}"), &bytes[..]));
        for (name, bytes) in storages.chain([("best/data.pkl".into(), pickle)]) {
            zip.start_file(name, zip::write::SimpleFileOptions::default().compression_method(method)).unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }
}
