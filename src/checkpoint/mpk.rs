//! The `.mpk` file: one MessagePack map with a version first and a checksum last. docs/checkpoints.md defines it.

use std::io::{self, Write};
use std::marker::PhantomData;

use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::message_pack::{MAX_VALUES, Value};
use super::record::{self, Record};
use super::{Checkpoint, Fault, MAX_FILE_BYTES, Training, Usage};
use crate::families::Spec;
use crate::net::engine::State;
use crate::net::weights::Weights;

/// The newest. A model that format 1 can describe is still written in that, so that every release opens it.
pub const VERSION: u64 = 2;
/// The first key, as MessagePack. Every version keeps it there, so that any release can tell a newer file.
const VERSION_KEY: &[u8] = b"\xaeformat_version";
/// The last key, and the header of its value of 8 bytes.
const CHECKSUM_KEY: &[u8] = b"\xa8checksum\xc4\x08";

#[derive(Serialize)]
pub struct Contents<'a> {
    format_version: u64,
    written_by: &'static str,
    metadata: BurnMetadata,
    model: &'a Spec,
    names: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<&'a Usage>,
    item: Record<'a>,
    training: Option<TrainingRecord<'a>>,
    _b: PhantomData<()>,
}

#[derive(Serialize)]
struct BurnMetadata {
    float: &'static str,
    int: &'static str,
    format: &'static str,
    version: &'static str,
    settings: &'static str,
}

const BURN_METADATA: BurnMetadata = BurnMetadata {
    float: "f32",
    int: "i32",
    format: "burn_core::record::file::NamedMpkFileRecorder<burn_core::record::settings::FullPrecisionSettings>",
    version: "0.21.0",
    settings: "FullPrecisionSettings",
};

#[derive(Serialize)]
struct TrainingRecord<'a> {
    progress: &'a serde_json::Value,
    steps: u64,
    loss_scale: f32,
    clean_steps: u32,
    model: Record<'a>,
    /// Nil when it equals `item`.
    ema: Option<Record<'a>>,
    first_moment: Record<'a>,
    second_moment: Record<'a>,
    gradients: Record<'a>,
}

impl<'a> Contents<'a> {
    pub fn new(
        (spec, names, usage): (&'a Spec, &'a [String], &'a Usage),
        weights: &'a Weights,
        training: Option<(&'a State, &'a serde_json::Value)>,
    ) -> Result<Self, String> {
        check_names(spec, names)?;
        let training = training.map(|(state, progress)| -> Result<_, String> {
            let ema_is_item = std::ptr::eq(&state.ema, weights) || state.ema == *weights;
            Ok(TrainingRecord {
                progress,
                steps: state.steps,
                loss_scale: Some(state.loss_scale).filter(|it| it.is_finite()).ok_or("the loss scale is not finite")?,
                clean_steps: state.clean_steps,
                model: Record::new(&state.model)?,
                ema: (!ema_is_item).then(|| Record::new(&state.ema)).transpose()?,
                first_moment: Record::new(&state.first_moment)?,
                second_moment: Record::new(&state.second_moment)?,
                gradients: Record::new(&state.gradients)?,
            })
        });
        let contents = Self {
            format_version: if spec.fits_first_format() { 1 } else { VERSION },
            written_by: concat!("yolotrain ", env!("CARGO_PKG_VERSION")),
            metadata: BURN_METADATA,
            model: spec,
            names,
            usage: (*usage != Usage::default()).then_some(usage),
            item: Record::new(weights)?,
            training: training.transpose()?,
            _b: PhantomData,
        };
        contents.check_limits(MAX_FILE_BYTES).map(|()| contents)
    }

    /// Refuses what the reader would.
    pub(super) fn check_limits(&self, max_bytes: u64) -> Result<(), String> {
        // For the keys and the plain entries of the outer maps.
        const FRAME_VALUES: usize = 80;
        let spec = serde_json::to_value(self.model).map_err(|cause| cause.to_string())?;
        let mut values = FRAME_VALUES + json_values(&spec) + self.names.len() + self.item.values();
        if let Some(it) = &self.training {
            let records = [&it.model, &it.first_moment, &it.second_moment, &it.gradients].into_iter().chain(&it.ema);
            values += json_values(it.progress) + records.map(Record::values).sum::<usize>();
        }
        if values > MAX_VALUES {
            return Err(format!(
                "its {values} values are over the limit of {MAX_VALUES}; use a model with fewer layers"
            ));
        }
        let mut counter = Counter(CHECKSUM_KEY.len() as u64 + 8);
        rmp_serde::encode::write_named(&mut counter, self).map_err(|cause| cause.to_string())?;
        match counter.0 {
            bytes if bytes > max_bytes => {
                Err(format!("its {bytes} bytes are over the limit of {max_bytes}; use a smaller model"))
            }
            _ => Ok(()),
        }
    }

    /// Streams the tensors from where they lie, without a copy.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut sealer = Sealer { out, hasher: Xxh3::new(), started: false, failure: None };
        if let Err(cause) = rmp_serde::encode::write_named(&mut sealer, self) {
            return Err(sealer.failure.unwrap_or_else(|| io::Error::other(cause)));
        }
        sealer.put(CHECKSUM_KEY)?;
        sealer.out.write_all(&sealer.hasher.digest().to_be_bytes())
    }
}

fn json_values(value: &serde_json::Value) -> usize {
    1 + match value {
        serde_json::Value::Array(items) => items.iter().map(json_values).sum(),
        serde_json::Value::Object(entries) => entries.values().map(|value| 1 + json_values(value)).sum(),
        _ => 0,
    }
}

/// Counts bytes without looking at them.
struct Counter(u64);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Hashes a map on its way out, and makes room in it for one more entry: the checksum.
struct Sealer<'a> {
    out: &'a mut dyn Write,
    hasher: Xxh3,
    started: bool,
    /// The encoder's own message would hide the cause, such as a full disk.
    failure: Option<io::Error>,
}

impl Sealer<'_> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.out.write_all(bytes)
    }
}

impl Write for Sealer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match bytes {
            // The first byte of a small map holds its number of entries.
            [header, ..] if !std::mem::replace(&mut self.started, true) => self.put(&[header + 1]).map(|()| 1),
            _ => self.put(bytes).map(|()| bytes.len()),
        };
        written.map_err(|cause| self.failure.insert(cause).kind().into())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub fn read(bytes: &[u8]) -> Result<Checkpoint, Fault> {
    verify(bytes)?;
    let root = Value::parse(bytes)?;
    let (spec, names): (Spec, Vec<String>) = (root.field("model")?, root.field("names")?);
    check_names(&spec, &names)?;
    let weights = record::read(root.require("item")?)?;
    let training = root.get("training").map(|training| read_training(training, &weights)).transpose()?;
    let usage = root.get("usage").map(|_| root.field("usage")).transpose()?.map(Usage::plausible).unwrap_or_default();
    Ok(Checkpoint { spec, names, weights, usage, training })
}

fn verify(bytes: &[u8]) -> Result<(), Fault> {
    let entries = bytes.get(if bytes.first() == Some(&0xde) { 3.. } else { 1.. }).unwrap_or_default();
    let Some(rest) = entries.strip_prefix(VERSION_KEY) else {
        if entries.starts_with(b"\xa8metadata") {
            let reason = "this Burn record is not from yolotrain and has no graph; `yolotrain convert` a .pt file";
            return Err(Fault::Unsuitable(reason.into()));
        }
        return Err("it has no format version".into());
    };
    match rmp_serde::from_slice::<u64>(rest) {
        Ok(1..=VERSION) => (),
        Ok(version) if version > VERSION => return Err(Fault::Newer(version)),
        _ => return Err("its format version cannot be read".into()),
    }
    match bytes.split_last_chunk() {
        Some((body, _)) if !body.ends_with(CHECKSUM_KEY) => Err("it is cut off, or its checksum is missing".into()),
        Some((body, checksum)) if *checksum == xxh3_64(body).to_be_bytes() => Ok(()),
        _ => Err("its checksum does not match".into()),
    }
}

fn check_names(spec: &Spec, names: &[String]) -> Result<(), String> {
    if names.len() == spec.nc { Ok(()) } else { Err(format!("it has {} names for {} classes", names.len(), spec.nc)) }
}

fn read_training(training: &Value, item: &Weights) -> Result<Training, String> {
    // Engines index these by the model's shapes. Only the model itself must have every entry.
    let part = |key: &str, whole: bool| {
        let part = record::read(training.require(key)?)?;
        let fits = part.iter().all(|(name, tensor)| item.get(name).is_some_and(|it| it.shape == tensor.shape));
        let complete = || item.keys().all(|name| part.contains_key(name) || name.ends_with("num_batches_tracked"));
        if fits && (!whole || complete()) { Ok(part) } else { Err(format!("`{key}` does not fit the model")) }
    };
    let state = State {
        model: part("model", true)?,
        ema: if training.get("ema").is_some() { part("ema", true)? } else { item.clone() },
        first_moment: part("first_moment", false)?,
        second_moment: part("second_moment", false)?,
        gradients: part("gradients", false)?,
        steps: training.field("steps")?,
        loss_scale: training.field("loss_scale")?,
        clean_steps: training.field("clean_steps")?,
    };
    Ok(Training { state, progress: training.get("progress").map(Value::to_json).unwrap_or_default() })
}
