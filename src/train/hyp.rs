//! Hyperparameters: their names and ranges, the built-in files, and files that change some of them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files::text::{YAML_LIMIT, parse_yaml_as, read_text};

const BUILT_IN: [(&str, &str); 4] = [
    ("low", include_str!("../../configs/hyps/hyp.scratch-low.yaml")),
    ("med", include_str!("../../configs/hyps/hyp.scratch-med.yaml")),
    ("high", include_str!("../../configs/hyps/hyp.scratch-high.yaml")),
    ("demo", include_str!("../../configs/hyps/hyp.demo.yaml")),
];

/// One hyperparameter: what a file may set it to, and how evolution moves it.
pub struct Gene {
    pub name: &'static str,
    allowed: RangeInclusive<f64>,
    pub limits: RangeInclusive<f64>,
    /// Scales its mutations. At 0 it never changes.
    pub gain: f64,
}

macro_rules! hyperparameters {
    ($($field:ident $name:literal: $allowed:expr, $limits:expr, $gain:literal;)*) => {
        /// YOLOv5's hyperparameters. The files in `configs/hyps` say what each means.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(try_from = "BTreeMap<String, f64>")]
        pub struct Hyp {
            $(#[serde(rename = $name)] pub $field: f64,)*
        }

        pub const GENES: &[Gene] = &[$(Gene { name: $name, allowed: $allowed, limits: $limits, gain: $gain }),*];

        impl Hyp {
            /// In the order of [`GENES`].
            pub fn values(&self) -> Vec<f64> {
                vec![$(self.$field),*]
            }

            /// Asks `value` for each of [`GENES`], in order.
            pub fn from_fn(mut value: impl FnMut(usize) -> f64) -> Self {
                let mut indices = 0..;
                Self { $($field: value(indices.next().unwrap_or_default())),* }
            }
        }
    };
}

// The field, its name in files, the values a file may give, evolution's limits, and its gain.
hyperparameters! {
    lr0 "lr0": 0.0..=f64::MAX, 1e-5..=0.1, 1.0;
    lrf "lrf": 0.0..=100.0, 0.01..=1.0, 1.0;
    momentum "momentum": 0.0..=0.9999, 0.6..=0.98, 0.3;
    weight_decay "weight_decay": 0.0..=1.0, 0.0..=0.001, 1.0;
    warmup_epochs "warmup_epochs": 0.0..=1e5, 0.0..=5.0, 1.0;
    warmup_momentum "warmup_momentum": 0.0..=1.0, 0.0..=0.95, 1.0;
    warmup_bias_lr "warmup_bias_lr": 0.0..=f64::MAX, 0.0..=0.2, 1.0;
    box_gain "box": 0.0..=f64::MAX, 0.02..=0.2, 1.0;
    cls "cls": 0.0..=f64::MAX, 0.2..=4.0, 1.0;
    cls_pw "cls_pw": 0.0..=f64::MAX, 0.5..=2.0, 1.0;
    obj "obj": 0.0..=f64::MAX, 0.2..=4.0, 1.0;
    obj_pw "obj_pw": 0.0..=f64::MAX, 0.5..=2.0, 1.0;
    iou_t "iou_t": 0.0..=1.0, 0.1..=0.7, 0.0;
    anchor_t "anchor_t": 1.01..=1000.0, 2.0..=8.0, 1.0;
    anchors "anchors": 0.0..=16.0, 2.0..=10.0, 2.0;
    fl_gamma "fl_gamma": 0.0..=10.0, 0.0..=2.0, 0.0;
    hsv_h "hsv_h": 0.0..=1.0, 0.0..=0.1, 1.0;
    hsv_s "hsv_s": 0.0..=1.0, 0.0..=0.9, 1.0;
    hsv_v "hsv_v": 0.0..=1.0, 0.0..=0.9, 1.0;
    degrees "degrees": 0.0..=360.0, 0.0..=45.0, 1.0;
    translate "translate": 0.0..=1.0, 0.0..=0.9, 1.0;
    scale "scale": 0.0..=1.0, 0.0..=0.9, 1.0;
    shear "shear": 0.0..=89.0, 0.0..=10.0, 1.0;
    perspective "perspective": 0.0..=0.01, 0.0..=0.001, 0.0;
    flipud "flipud": 0.0..=1.0, 0.0..=1.0, 1.0;
    fliplr "fliplr": 0.0..=1.0, 0.0..=1.0, 0.0;
    mosaic "mosaic": 0.0..=1.0, 0.0..=1.0, 1.0;
    mixup "mixup": 0.0..=1.0, 0.0..=1.0, 1.0;
    copy_paste "copy_paste": 0.0..=1.0, 0.0..=1.0, 1.0;
}

impl Default for Hyp {
    fn default() -> Self {
        let low: BTreeMap<String, f64> = serde_yaml::from_str(BUILT_IN[0].1).expect("the built-in file is valid");
        Self::from_fn(|index| low.get(GENES[index].name).copied().unwrap_or(0.0))
    }
}

impl TryFrom<BTreeMap<String, f64>> for Hyp {
    type Error = String;

    fn try_from(changes: BTreeMap<String, f64>) -> Result<Self, String> {
        changes.iter().try_for_each(|(name, &value)| check(name, value))?;
        let defaults = Self::default().values();
        Ok(Self::from_fn(|index| changes.get(GENES[index].name).copied().unwrap_or(defaults[index])))
    }
}

fn check(name: &str, value: f64) -> Result<(), String> {
    let Some(gene) = GENES.iter().find(|gene| gene.name == name) else {
        let names: Vec<_> = GENES.iter().map(|gene| gene.name).collect();
        return Err(format!("`{name}` is no hyperparameter; remove it, or use one of {}", names.join(", ")));
    };
    match (gene.allowed.start(), gene.allowed.end()) {
        _ if gene.allowed.contains(&value) => Ok(()),
        (low, &f64::MAX) => Err(format!("{name} is {value}; use a number from {low} up")),
        (low, high) => Err(format!("{name} is {value}; use a number from {low} to {high}")),
    }
}

/// `origin`, with the line on which the YAML `text` sets `key`.
pub fn place_of(key: &str, text: &str, origin: &str) -> String {
    match text.lines().position(|line| line.split(':').next().is_some_and(|found| found.trim() == key)) {
        Some(index) => format!("{origin}:{}", index + 1),
        None => origin.to_owned(),
    }
}

impl Hyp {
    /// Reads what `--hyp` names: a file, else a built-in one such as `med` or `data/hyps/hyp.scratch-med.yaml`.
    pub fn load(argument: &Path) -> Result<Self> {
        let origin = argument.display().to_string();
        if argument.is_file() {
            return Self::parse(&read_text(argument, YAML_LIMIT)?, &origin);
        }
        let name = origin.rsplit(['/', '\\']).next().unwrap_or_default();
        let name = name.trim_end_matches(".yaml").trim_start_matches("hyp.").trim_start_matches("scratch-");
        match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => Self::parse(text, &origin),
            None => Err(Error::input(format!("{origin}: no such file; give --hyp a YAML file, or low, med or high"))),
        }
    }

    fn parse(text: &str, origin: &str) -> Result<Self> {
        // As text, since PyYAML puts quotes around a number such as 1e-3.
        let entries = parse_yaml_as::<Option<BTreeMap<String, String>>>(text, origin)?.unwrap_or_default();
        let mut changes = BTreeMap::new();
        for (name, written) in entries {
            let number = written.trim().parse().map_err(|_| format!("{name} is `{written}`; use a number such as 0.5"));
            let value = number.and_then(|value| check(&name, value).map(|()| value));
            let value = value.map_err(|what| Error::input(format!("{}: {what}", place_of(&name, text, origin))))?;
            changes.insert(name, value);
        }
        Self::try_from(changes).map_err(Error::input)
    }

    /// How many new anchors each level should get, if any.
    pub fn anchors_per_level(&self) -> Option<usize> {
        Some(self.anchors.round_ties_even() as usize).filter(|&count| count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn built_in_files_are_found_by_any_of_their_names() {
        let load = |name: &str| Hyp::load(Path::new(name)).unwrap();
        assert_eq!(load("hyp.scratch-low.yaml"), Hyp::default());
        let (med, high) = (load("med"), load(r"data\hyps\hyp.scratch-high.yaml"));
        assert_eq!((med.lrf, med.cls, med.obj, med.scale, med.mixup, med.copy_paste), (0.1, 0.3, 0.7, 0.9, 0.1, 0.0));
        assert_eq!(high, Hyp { copy_paste: 0.1, ..med });
    }

    #[test]
    fn a_file_gives_only_what_it_changes() {
        let changed = Hyp::parse("lr0: '1e-3'\nbox: 1 # heavy\n", "h.yaml").unwrap();
        assert_eq!(changed, Hyp { lr0: 0.001, box_gain: 1.0, ..Hyp::default() });
        assert_eq!(Hyp::parse("# nothing yet\n", "h.yaml").unwrap(), Hyp::default());
        assert_eq!(Hyp::parse(&serde_yaml::to_string(&changed).unwrap(), "h.yaml").unwrap(), changed);
    }

    #[test]
    fn a_wrong_entry_is_named_with_its_line() {
        for (entry, cure) in [("lr: 0.1", "lr0"), ("mosaic: 2", "0 to 1"), ("lrf: 0,1", "a number"), ("box: nan", "up")]
        {
            let error = Hyp::parse(&format!("lr0: 0.01\n{entry}\n"), "h.yaml").unwrap_err().to_string();
            assert!(error.starts_with("h.yaml:2: ") && error.contains(cure), "{error}");
        }
    }
}
