//! A state dict as a Burn record: a map per module, an array per numbered list, and an id with each tensor.

use std::collections::BTreeMap;

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::message_pack::{MAX_DEPTH, Value};
use super::{MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS};
use crate::net::weights::{HostTensor, Weights};

// Burn stores tensors in the host's byte order, and a checkpoint must open on any host.
const _: () = assert!(cfg!(target_endian = "little"));

/// BatchNorm's parameters: PyTorch's name, then Burn's.
const RENAMED: [(&str, &str); 2] = [(".bn.weight", ".bn.gamma"), (".bn.bias", ".bn.beta")];

/// The most parts of a name. The maps around a record and within a tensor take the other levels.
const MAX_PARTS: usize = MAX_DEPTH - 8;

pub enum Record<'a> {
    Tensor { id: u64, tensor: &'a HostTensor },
    Module(BTreeMap<String, Record<'a>>),
}

impl<'a> Record<'a> {
    pub fn new(weights: &'a Weights) -> Result<Self, String> {
        if weights.len() > MAX_TENSORS {
            return Err(format!("it is over the limit of {MAX_TENSORS} tensors"));
        }
        let mut root = Self::Module(BTreeMap::new());
        for (name, tensor) in weights {
            let stored = rename(name, RENAMED);
            if stored.len() > MAX_NAME_BYTES || stored.split('.').count() > MAX_PARTS || tensor.shape.len() > MAX_RANK {
                return Err(format!("{name} has too long a name or too many axes"));
            }
            let clash = || format!("{name} names both a tensor and a module");
            let mut place = &mut root;
            for part in stored.split('.') {
                let Self::Module(members) = place else { return Err(clash()) };
                place = members.entry(part.into()).or_insert_with(|| Self::Module(BTreeMap::new()));
            }
            if !matches!(place, Self::Module(members) if members.is_empty()) {
                return Err(clash());
            }
            // Burn draws ids at random. Deriving them keeps equal checkpoints equal in bytes.
            *place = Self::Tensor { id: xxhash_rust::xxh3::xxh3_64(name.as_bytes()), tensor };
        }
        Ok(root)
    }

    /// The MessagePack values that this becomes, keys included, or a few more.
    pub fn values(&self) -> usize {
        match self {
            Self::Tensor { tensor, .. } => 11 + tensor.shape.len(),
            Self::Module(members) => {
                let own = list_length(members).map_or(members.len() + 2, |length| length - members.len());
                1 + own + members.values().map(Self::values).sum::<usize>()
            }
        }
    }
}

fn rename(name: &str, endings: [(&str, &str); 2]) -> String {
    let renamed = endings.iter().find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)));
    renamed.unwrap_or_else(|| name.into())
}

impl Serialize for Record<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        struct Data<'a> {
            bytes: &'a serde_bytes::Bytes,
            shape: &'a [usize],
            dtype: &'static str,
        }

        match self {
            Self::Tensor { id, tensor } => {
                let bytes = serde_bytes::Bytes::new(bytemuck::cast_slice(&tensor.values));
                let mut map = serializer.serialize_map(Some(2))?;
                map.serialize_entry("id", &base32(*id))?;
                map.serialize_entry("param", &Data { bytes, shape: &tensor.shape, dtype: "F32" })?;
                map.end()
            }
            Self::Module(members) => match list_length(members) {
                // Layers without weights are nil.
                Some(length) => serializer.collect_seq((0..length).map(|index| members.get(&index.to_string()))),
                None => {
                    // Burn requires a convolution's `bias` even where there is none.
                    let no_bias = members.contains_key("weight") && !members.contains_key("bias");
                    let members = members.iter().map(|(key, member)| (key.as_str(), Some(member)));
                    serializer.collect_map(members.chain(no_bias.then_some(("bias", None))))
                }
            },
        }
    }
}

/// The length of the list that the members form, if they are all numbered.
fn list_length(members: &BTreeMap<String, Record>) -> Option<usize> {
    let index = |key: &String| key.parse::<u16>().ok().filter(|index| index.to_string() == *key);
    let last = members.keys().map(index).collect::<Option<Vec<_>>>()?.into_iter().max()?;
    Some(usize::from(last) + 1)
}

/// The little-endian bytes of `id` in unpadded base32hex, lower case.
fn base32(id: u64) -> String {
    data_encoding::BASE32_DNSSEC.encode(&id.to_le_bytes())
}

pub fn read(record: &Value) -> Result<Weights, String> {
    let mut weights = Weights::new();
    collect(record, "", &mut weights)?;
    Ok(weights)
}

fn collect(value: &Value, name: &str, into: &mut Weights) -> Result<(), String> {
    if let (Some(Value::Text(_)), Some(data)) = (value.get("id"), value.get("param")) {
        if into.len() == MAX_TENSORS {
            return Err(format!("it is over the limit of {MAX_TENSORS} tensors"));
        }
        let tensor = tensor(data).ok_or_else(|| format!("{name} is not a whole F32 tensor"))?;
        into.insert(rename(name, RENAMED.map(|(ours, burns)| (burns, ours))), tensor);
        return Ok(());
    }
    let mut member = |key: &str, member: &Value| match name {
        _ if name.len() + key.len() >= MAX_NAME_BYTES => {
            Err(format!("a name is over the limit of {MAX_NAME_BYTES} bytes"))
        }
        "" => collect(member, key, into),
        _ => collect(member, &format!("{name}.{key}"), into),
    };
    match value {
        Value::Map(entries) => entries.iter().try_for_each(|(key, value)| member(key, value)),
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| member(&index.to_string(), item)),
        _ if value.is_nil() => Ok(()),
        _ => Err(format!("{name} is neither a module nor a tensor")),
    }
}

fn tensor(data: &Value) -> Option<HostTensor> {
    let (Value::Bytes(bytes), Value::Text("F32")) = (data.get("bytes")?, data.get("dtype")?) else { return None };
    let shape: Vec<usize> = data.field("shape").ok()?;
    let size = shape.iter().try_fold(size_of::<f32>(), |size, &side| size.checked_mul(side))?;
    (size == bytes.len() && shape.len() <= MAX_RANK)
        .then(|| HostTensor::new(shape, bytemuck::pod_collect_to_vec(bytes)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn ids_are_base32hex_of_their_little_endian_bytes() {
        // Python: base64.b32hexencode(b"foobarba")
        assert_eq!(super::base32(u64::from_le_bytes(*b"foobarba")), "cpnmuoj1e9h62");
    }
}
