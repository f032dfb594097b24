//! The zip archive of a `.pt` file, and the tensors that its pickle describes as views of the storages in it.

use std::collections::HashMap;
use std::io::{Cursor, Read};

use half::{bf16, f16};

use super::pickle::Node;
use super::{Fault, MAX_RANK};
use crate::net::weights::HostTensor;

const MAX_PICKLE_BYTES: usize = 32 << 20;
/// What is unpacked and built may be this many times the file, plus the pickle's limit. Half-precision weights need 3.
const MAX_GROWTH: usize = 8;
const MAX_UNPACKED_BYTES: usize = u32::MAX as usize;

pub struct Archive<'a> {
    zip: zip::ZipArchive<Cursor<&'a [u8]>>,
    /// The folder of `data.pkl`, which PyTorch names after the file as first saved, in any encoding.
    root: Vec<u8>,
    storages: HashMap<String, Vec<u8>>,
    bytes_left: usize,
}

impl<'a> Archive<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, Fault> {
        let zip = zip::ZipArchive::new(Cursor::new(bytes))
            .map_err(|cause| format!("its zip archive is cut off or broken ({cause})"))?;
        let roots = zip.file_names_raw().filter_map(|name| name.strip_suffix(b"data.pkl"));
        let Some(root) = roots.min_by_key(|root| root.len()).map(Vec::from) else {
            return Err(Fault::Unsuitable("this zip archive is no PyTorch file; if it holds one, unpack it".into()));
        };
        let bytes_left =
            bytes.len().saturating_mul(MAX_GROWTH).saturating_add(MAX_PICKLE_BYTES).min(MAX_UNPACKED_BYTES);
        let mut archive = Self { zip, root, storages: HashMap::new(), bytes_left };
        if archive.find("constants.pkl").is_some() {
            return Err(Fault::Unsuitable("this is a TorchScript export; use the .pt file that training wrote".into()));
        }
        if archive.find("byteorder").is_some() && archive.member("byteorder", 16)? == b"big" {
            return Err(Fault::Unsuitable("it is big-endian; save it again on a little-endian machine".into()));
        }
        Ok(archive)
    }

    pub fn pickle(&mut self) -> Result<Vec<u8>, Fault> {
        self.member("data.pkl", MAX_PICKLE_BYTES)
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.zip.index_for_name_raw(&[&self.root, name.as_bytes()].concat())
    }

    fn member(&mut self, name: &str, limit: usize) -> Result<Vec<u8>, Fault> {
        let index = self.find(name).ok_or_else(|| format!("{name} is missing from its archive"))?;
        let limit = limit.min(self.bytes_left);
        let unreadable = |cause: &dyn std::fmt::Display| format!("{name} in its archive cannot be read ({cause})");
        // PyTorch can be told to leave its checksums at zero.
        let unchecked = self.zip.by_index_data(index).is_ok_and(|entry| entry.crc32() == 0);
        let options = zip::read::ZipReadOptions::new().ignore_crc32(unchecked);
        let member = self.zip.by_index_with_options(index, options).map_err(|cause| unreadable(&cause))?;
        let size = usize::try_from(member.size()).unwrap_or(usize::MAX);
        if size > limit {
            return Err(format!("{name} in its archive would unpack to {size} bytes, over the limit of {limit}").into());
        }
        let mut bytes = Vec::with_capacity(size + 1);
        // Asking for one byte more reaches the end, where the CRC is checked, and shows a false size.
        member.take(size as u64 + 1).read_to_end(&mut bytes).map_err(|cause| unreadable(&cause))?;
        if bytes.len() != size {
            return Err(unreadable(&"its size is not as stated").into());
        }
        self.bytes_left -= size;
        Ok(bytes)
    }

    /// The tensor or parameter that `node` would rebuild, widened to f32.
    pub fn tensor(&mut self, node: Node, name: &str) -> Result<HostTensor, Fault> {
        let view = View::of(node).ok_or_else(|| format!("{name} is not a plain, dense tensor"))?;
        let Some((width, convert)) = element(view.class) else {
            return Err(Fault::Unsuitable(format!("{name} is a {}; use weights that are not quantised", view.class)));
        };
        if !self.storages.contains_key(view.key) {
            let bytes = self.member(&format!("data/{}", view.key), usize::MAX)?;
            self.storages.insert(view.key.into(), bytes);
        }
        let storage = &self.storages[view.key];
        let count = view.count(storage.len() / width).ok_or_else(|| format!("{name} lies outside its storage"))?;
        self.bytes_left = (count.checked_mul(size_of::<f32>()).and_then(|bytes| self.bytes_left.checked_sub(bytes)))
            .ok_or_else(|| format!("its tensors are over the limit of {MAX_GROWTH} times the file's size, or 4 GiB"))?;

        let mut values = Vec::with_capacity(count);
        let mut index = vec![0; view.shape.len()];
        let mut position = view.offset;
        for _ in 0..count {
            values.push(convert(&storage[position * width..][..width]));
            for axis in (0..index.len()).rev() {
                if index[axis] + 1 < view.shape[axis] {
                    index[axis] += 1;
                    position += view.strides[axis];
                    break;
                }
                position -= index[axis] * view.strides[axis];
                index[axis] = 0;
            }
        }
        Ok(HostTensor::new(view.shape, values))
    }
}

struct View<'a> {
    /// Such as `HalfStorage`.
    class: &'a str,
    key: &'a str,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn of(node: Node<'a>) -> Option<Self> {
        let mut call = node.call()?;
        // A parameter wraps a tensor, and a tensor with attributes wraps a plain one.
        for _ in 0..3 {
            let arguments = call.1.items()?;
            call = match (call.0.global()?.1, arguments.as_slice()) {
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", [tensor, ..]) => tensor.call()?,
                ("_rebuild_from_type" | "_rebuild_from_type_v2", &[callee, _, arguments, ..]) => (callee, arguments),
                ("_rebuild_tensor" | "_rebuild_tensor_v2", &[storage, offset, shape, strides, ..]) => {
                    // ("storage", class, key, device, length)
                    let &[_, class, key, ..] = storage.persistent_id()?.items()?.as_slice() else { return None };
                    let counts = |node: Node| node.items()?.into_iter().map(Node::count).collect::<Option<Vec<_>>>();
                    let (shape, strides) = (counts(shape)?, counts(strides)?);
                    let (class, key, offset) = (class.global()?.1, key.text()?, offset.count()?);
                    let sound = shape.len() == strides.len() && shape.len() <= MAX_RANK;
                    return sound.then_some(Self { class, key, offset, shape, strides });
                }
                _ => return None,
            };
        }
        None
    }

    /// The number of values, if all lie within a storage of `length`.
    fn count(&self, length: usize) -> Option<usize> {
        let count = self.shape.iter().try_fold(1usize, |count, &side| count.checked_mul(side))?;
        if count == 0 {
            return Some(0);
        }
        let mut axes = self.shape.iter().zip(&self.strides);
        let last =
            axes.try_fold(self.offset, |last, (side, &stride)| last.checked_add((side - 1).checked_mul(stride)?))?;
        (last < length).then_some(count)
    }
}

type Widen = fn(&[u8]) -> f32;

/// The width of a storage class's values, and how to read one.
fn element(class: &str) -> Option<(usize, Widen)> {
    fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
        bytes.try_into().expect("the caller cuts values to their width")
    }
    Some(match class {
        "HalfStorage" => (2, |bytes| f16::from_le_bytes(array(bytes)).to_f32()),
        "BFloat16Storage" => (2, |bytes| bf16::from_le_bytes(array(bytes)).to_f32()),
        "FloatStorage" => (4, |bytes| f32::from_le_bytes(array(bytes))),
        "DoubleStorage" => (8, |bytes| f64::from_le_bytes(array(bytes)) as f32),
        "IntStorage" => (4, |bytes| i32::from_le_bytes(array(bytes)) as f32),
        "LongStorage" => (8, |bytes| i64::from_le_bytes(array(bytes)) as f32),
        _ => return None,
    })
}
