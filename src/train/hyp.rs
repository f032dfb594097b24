//! A run's hyperparameters, and the changes to them that files and flags give before the model's family is known.

use std::collections::BTreeMap;
use std::ops::Index;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::families::{self, Gene, Preset, Recipe};
use crate::files::text::{YAML_LIMIT, parse_yaml_as, read_text};

/// Two families whose defaults are further apart than this factor mean different things by one name.
const OTHER_SCALE: f64 = 10.0;

/// A value for each gene of a recipe. The files in `configs/hyps` say what each means.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "BTreeMap<String, f64>")]
pub struct Hyp(Vec<(String, f64)>);

impl Hyp {
    /// The recipe's defaults.
    pub fn of(recipe: &Recipe) -> Self {
        let file: BTreeMap<String, f64> = serde_yaml::from_str(recipe.defaults.yaml).expect("a preset is valid");
        Self::from_fn(recipe, |gene| file.get(gene.name).copied().unwrap_or(0.0))
    }

    /// Asks `value` for each of the recipe's genes, in order.
    pub fn from_fn(recipe: &Recipe, mut value: impl FnMut(&Gene) -> f64) -> Self {
        Self(recipe.genes().map(|gene| (gene.name.to_owned(), value(gene))).collect())
    }

    /// Stored values, checked, completed and put in the recipe's order.
    pub fn checked(&self, recipe: &Recipe) -> Result<Self, String> {
        let mut hyp = Self::of(recipe);
        for (name, value) in &self.0 {
            check(
                recipe.gene(name).ok_or_else(|| format!("`{name}` is no hyperparameter of {}", recipe.title))?,
                *value,
            )?;
            hyp.set(name, *value);
        }
        Ok(hyp)
    }

    /// One that only some families have. For the others, index by name.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| *value)
    }

    /// Does nothing if the family lacks it.
    pub fn set(&mut self, name: &str, value: f64) {
        self.0.iter_mut().filter(|(own, _)| own == name).for_each(|entry| entry.1 = value);
    }

    pub fn values(&self) -> Vec<f64> {
        self.0.iter().map(|(_, value)| *value).collect()
    }

    pub fn by_name(&self) -> BTreeMap<String, f64> {
        self.0.iter().cloned().collect()
    }

    /// How many new anchors each level should get, if any.
    pub fn anchors_per_level(&self) -> Option<usize> {
        Some(self.get("anchors")?.round_ties_even() as usize).filter(|&count| count > 0)
    }
}

impl Index<&str> for Hyp {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        &self.0.iter().find(|(own, _)| own == name).unwrap_or_else(|| panic!("every recipe has `{name}`")).1
    }
}

/// A checkpoint does not keep their order.
impl PartialEq for Hyp {
    fn eq(&self, other: &Self) -> bool {
        self.by_name() == other.by_name()
    }
}

impl From<BTreeMap<String, f64>> for Hyp {
    fn from(values: BTreeMap<String, f64>) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Serialize for Hyp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

fn check(gene: &Gene, value: f64) -> Result<(), String> {
    let name = gene.name;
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

/// What `--hyp` and `--config` say, in the order in which they say it.
#[derive(Clone, Debug, Default)]
pub struct HypChanges(Vec<Change>);

#[derive(Clone, Debug)]
enum Change {
    /// Back to the family's defaults, which is where a file starts.
    Defaults,
    /// A built-in file, by name and as it was written.
    Preset {
        name: String,
        written: String,
    },
    Value {
        name: String,
        value: f64,
        place: String,
    },
}

impl HypChanges {
    /// Adds one word of `--hyp`: a file, `NAME=VALUE`, or a preset such as `med` or `data/hyps/hyp.scratch-med.yaml`.
    pub fn add(&mut self, argument: &Path) -> Result<()> {
        let written = argument.display().to_string();
        if argument.is_file() {
            return self.add_text(&read_text(argument, YAML_LIMIT)?, &written);
        }
        if let Some((name, value)) = written.split_once('=').filter(|_| !written.contains(['/', '\\'])) {
            return self.add_value(name.trim(), value, "--hyp".into());
        }
        let name = written.rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".yaml");
        let name = ["hyp.", "scratch-", "scratch."].iter().fold(name, |name, prefix| name.trim_start_matches(prefix));
        if !families::recipes().iter().any(|recipe| preset(recipe, name).is_some()) {
            let known = families::recipes().map(|recipe| format!("{} for {}", preset_names(&recipe), recipe.title));
            let cure = format!("give --hyp a YAML file, NAME=VALUE or a preset: {}", known.join("; "));
            return Err(Error::input(format!("{written}: no such file; {cure}")));
        }
        self.0.push(Change::Preset { name: name.to_owned(), written });
        Ok(())
    }

    /// Adds the entries of a file.
    pub fn add_text(&mut self, text: &str, origin: &str) -> Result<()> {
        // As text, since PyYAML puts quotes around a number such as 1e-3.
        let entries = parse_yaml_as::<Option<BTreeMap<String, String>>>(text, origin)?.unwrap_or_default();
        self.restart();
        entries.iter().try_for_each(|(name, written)| self.add_value(name, written, place_of(name, text, origin)))
    }

    pub fn restart(&mut self) {
        self.0.push(Change::Defaults);
    }

    /// Refuses at once what no family takes. Messages about the value begin with `place`.
    pub fn add_value(&mut self, name: &str, written: &str, place: String) -> Result<()> {
        let fault = |what: String| Error::input(format!("{place}: {what}"));
        let genes: Vec<_> = families::recipes().iter().filter_map(|recipe| recipe.gene(name)).collect();
        let Some(first) = genes.first() else {
            let names = families::recipes().into_iter().flat_map(|recipe| recipe.genes()).map(|gene| gene.name);
            let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, name)).unwrap_or_default();
            return Err(fault(format!("`{name}` is no hyperparameter; remove it, or use the nearest, `{nearest}`")));
        };
        let value = written.trim().parse();
        let value = value.map_err(|_| fault(format!("{name} is `{written}`; use a number such as 0.5")))?;
        if genes.iter().all(|gene| check(gene, value).is_err()) {
            check(first, value).map_err(fault)?;
        }
        self.0.push(Change::Value { name: name.to_owned(), value, place });
        Ok(())
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The changes that no later file or preset undoes.
    fn in_force(&self) -> &[Change] {
        let restarts = |change: &Change| matches!(change, Change::Defaults | Change::Preset { .. });
        &self.0[self.0.iter().rposition(restarts).unwrap_or(0)..]
    }

    /// Whether the user has written a value for `name`.
    pub fn gives(&self, name: &str) -> bool {
        self.in_force().iter().any(|change| matches!(change, Change::Value { name: own, .. } if own == name))
    }

    /// `hyp` with these changes. Warns of those that are meant for another family.
    pub fn lay_over(&self, mut hyp: Hyp, recipe: &Recipe) -> Result<Hyp> {
        let mut lacking = Vec::new();
        for change in self.in_force() {
            match change {
                Change::Defaults => hyp = Hyp::of(recipe),
                Change::Preset { name, written } => {
                    let Some(preset) = preset(recipe, name) else {
                        let (title, own) = (recipe.title, preset_names(recipe));
                        return Err(Error::input(format!(
                            "--hyp {written}: this preset is not for {title}; use {own}, or give a YAML file"
                        )));
                    };
                    let mut changes = Self::default();
                    changes.add_text(preset.yaml, written)?;
                    hyp = changes.lay_over(hyp, recipe)?;
                }
                Change::Value { name, value, place } => {
                    let Some(gene) = recipe.gene(name) else {
                        lacking.push(format!("`{name}` ({place})"));
                        continue;
                    };
                    check(gene, *value).map_err(|what| Error::input(format!("{place}: {what}")))?;
                    if let Some(doubt) = doubt(recipe, gene, *value) {
                        tracing::warn!("{place}: {doubt}");
                    }
                    hyp.set(name, *value);
                }
            }
        }
        if !lacking.is_empty() {
            tracing::warn!("ignoring what is no hyperparameter of {}: {}", recipe.title, lacking.join(", "));
        }
        Ok(hyp)
    }
}

fn preset(recipe: &Recipe, name: &str) -> Option<&'static Preset> {
    recipe.presets.iter().find(|preset| preset.name == name)
}

fn preset_names(recipe: &Recipe) -> String {
    recipe.presets.iter().map(|preset| preset.name).collect::<Vec<_>>().join(", ")
}

/// Says so if `value` is unusual in this family, and usual in one that gives the gene quite another scale.
fn doubt(recipe: &Recipe, gene: &Gene, value: f64) -> Option<String> {
    let (name, own) = (gene.name, Hyp::of(recipe)[gene.name]);
    let suits = |other: &Recipe| {
        let is_usual = other.gene(name).is_some_and(|theirs| theirs.limits.contains(&value));
        is_usual && Hyp::of(other).get(name).is_some_and(|theirs| theirs.max(own) > OTHER_SCALE * theirs.min(own))
    };
    let other = families::recipes().into_iter().find(suits).filter(|_| !gene.limits.contains(&value))?;
    Some(format!(
        "{name} {value} suits {}, but for {} the default is {own}; it is used as given, so remove it unless you mean it",
        other.title, recipe.title
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(recipe: &Recipe, words: &[&str]) -> Result<Hyp> {
        let mut changes = HypChanges::default();
        words.iter().try_for_each(|word| changes.add(Path::new(word)))?;
        changes.lay_over(Hyp::of(recipe), recipe)
    }

    fn parse(recipe: &Recipe, text: &str) -> Result<Hyp> {
        let mut changes = HypChanges::default();
        changes.add_text(text, "h.yaml")?;
        changes.lay_over(Hyp::of(recipe), recipe)
    }

    #[test]
    fn presets_are_found_by_any_of_their_names_and_only_in_their_family() {
        let [v5, v7, ultralytics] = families::recipes();
        assert_eq!(given(&v5, &["hyp.scratch-low.yaml"]).unwrap(), Hyp::of(&v5));
        let med = given(&v5, &["med"]).unwrap();
        assert_eq!(["lrf", "cls", "obj", "scale", "mixup"].map(|name| med[name]), [0.1, 0.3, 0.7, 0.9, 0.1]);
        let high = given(&v5, &[r"data\hyps\hyp.scratch-high.yaml"]).unwrap();
        assert_eq!(high, given(&v5, &["med", "copy_paste=0.1"]).unwrap());

        let values = |word| {
            let hyp = given(&v7, &[word]).unwrap();
            ["lrf", "cls", "obj", "translate", "scale", "mixup", "paste_in", "loss_ota"].map(|name| hyp[name])
        };
        assert_eq!(values("data/hyp.scratch.tiny.yaml"), [0.01, 0.5, 1.0, 0.1, 0.5, 0.05, 0.05, 1.0]);
        assert_eq!(values("p5"), [0.1, 0.3, 0.7, 0.2, 0.9, 0.15, 0.15, 1.0]);
        assert_eq!(values("custom"), [0.1, 0.3, 0.7, 0.2, 0.5, 0.0, 0.0, 1.0]);
        assert!(given(&ultralytics, &["low"]).unwrap_err().to_string().contains("not for YOLOv5u"));
    }

    #[test]
    fn every_preset_holds_only_genes_of_its_recipe_and_raises_no_doubt() {
        for recipe in families::recipes() {
            for preset in recipe.presets {
                let stored: Hyp = serde_yaml::from_str(preset.yaml).unwrap();
                let hyp = stored.checked(&recipe).unwrap();
                assert!(recipe.genes().all(|gene| doubt(&recipe, gene, hyp[gene.name]).is_none()), "{}", preset.name);
            }
        }
    }

    #[test]
    fn a_file_changes_the_defaults_of_whichever_family_it_meets() {
        for (recipe, gain) in families::recipes().iter().zip([0.05, 0.05, 7.5]) {
            let changed = parse(recipe, "lr0: '1e-3'\ncls: 1 # heavy\nobj: 2\n").unwrap();
            assert_eq!((changed["lr0"], changed["cls"], changed["box"]), (0.001, 1.0, gain));
            assert_eq!(changed.get("obj"), recipe.gene("obj").map(|_| 2.0));
            assert_eq!(parse(recipe, "# nothing yet\n").unwrap(), Hyp::of(recipe));
            assert_eq!(parse(recipe, &serde_yaml::to_string(&changed).unwrap()).unwrap(), changed);
        }
    }

    #[test]
    fn a_gain_on_another_familys_scale_is_doubted() {
        let [v5, _, ultralytics] = families::recipes();
        let said = |recipe: &Recipe, name, value| doubt(recipe, recipe.gene(name).unwrap(), value);
        assert!(said(&v5, "box", 7.5).unwrap().contains("suits YOLOv5u, YOLOv8"));
        assert!(said(&ultralytics, "box", 0.05).unwrap().contains("the default is 7.5"));
        assert!(said(&v5, "cls_pw", 0.0).is_some());
        for (name, value) in [("box", 0.3), ("cls", 0.1), ("lr0", 1.0)] {
            assert_eq!(said(&v5, name, value), None);
        }
    }

    #[test]
    fn a_wrong_entry_is_named_with_its_line() {
        let [v5, _, ultralytics] = families::recipes();
        let cases = [("lr: 0.1", "`lr0`"), ("mosaic: 2", "0 to 1"), ("lrf: 0,1", "a number"), ("box: nan", "up")];
        let cases = cases.map(|case| (v5, case)).into_iter().chain([(ultralytics, ("cls_pw: 2", "0 to 1"))]);
        for (recipe, (entry, cure)) in cases {
            let error = parse(&recipe, &format!("lr0: 0.01\n{entry}\n")).unwrap_err().to_string();
            assert!(error.starts_with("h.yaml:2: ") && error.contains(cure), "{error}");
        }
    }
}
