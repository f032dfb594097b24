//! Where a new run's model comes from: its description, its family's recipe and its first weights.

use std::path::{Path, PathBuf};

use super::changes::Changes;
use super::classes;
use super::context::Context;
use super::run::Network;
use super::settings::{DEFAULT_GRAPH, Settings};
use crate::checkpoint::{self, Checkpoint};
use crate::error::{Error, Result};
use crate::families::{self, Anchors, Architecture, Recipe, Spec};
use crate::net::params::fresh_weights;
use crate::net::weights::Weights;

/// What a new model is made from.
pub struct Origin {
    spec: Spec,
    spec_file: PathBuf,
    pub recipe: Recipe,
    pretrained: Option<(Checkpoint, PathBuf)>,
}

impl Origin {
    /// Also gives the settings, since their defaults are those of the model's family.
    pub fn load(context: Context, changes: &Changes) -> Result<(Self, Settings)> {
        let Settings { cfg, mut weights, .. } = changes.provisional()?;
        let named = |path: &Path| !path.as_os_str().is_empty();
        let described = named(&cfg).then(|| describe(context, &cfg)).transpose()?;
        if let Some(spec) = described.as_ref().filter(|_| !changes.entries.contains_key("weights")) {
            weights = families::recipe(spec).weights.into();
        }
        let file = named(&weights).then(|| context.host.weights_file(&weights)).transpose()?;
        let pretrained =
            file.map(|file| checkpoint::load_for_transfer(&file).map(|found| (found, file))).transpose()?;
        let (spec, spec_file) = match (described, &pretrained) {
            (Some(spec), _) => (spec, cfg),
            (None, Some((checkpoint, file))) => (checkpoint.spec.clone(), file.clone()),
            (None, None) => (families::load_spec(Path::new(DEFAULT_GRAPH))?, DEFAULT_GRAPH.into()),
        };
        let recipe = families::recipe(&spec);
        let settings = changes.lay_over(&Settings::of(&recipe), &recipe)?;
        Ok((Self { spec, spec_file, recipe, pretrained }, settings))
    }

    /// Makes the paths in `settings` lead to the same model from any working folder.
    pub fn pin(&self, settings: &mut Settings) {
        let absolute = |path: &Path| std::path::absolute(path).ok().filter(|path| path.to_str().is_some());
        if settings.cfg.is_file() {
            settings.cfg = absolute(&settings.cfg).unwrap_or_else(|| settings.cfg.clone());
        }
        if let Some((_, file)) = &self.pretrained {
            let is_release = file.parent() != settings.weights.parent();
            let pinned = if is_release { settings.weights.file_name().map(PathBuf::from) } else { absolute(file) };
            settings.weights = pinned.unwrap_or_else(|| file.clone());
        }
    }

    pub fn network(&self, settings: &Settings, names: &[String]) -> Result<Network> {
        let mut spec = Spec { nc: names.len(), ..self.spec.clone() };
        if let Some(count) = settings.hyp.anchors_per_level() {
            spec.anchors = Some(Anchors::Count(count));
        }
        if let (Some((pretrained, _)), Ok(family)) = (&self.pretrained, spec.family())
            && (pretrained.spec.family().is_ok_and(|own| own.name() == family.name()))
            && pretrained.spec.width_multiple == spec.width_multiple
        {
            family.keep_shapes(&mut spec, &pretrained.weights);
        }
        let model = Architecture::build(&spec, self.spec_file.display())?;
        Ok(Network { model, names: names.to_vec(), origin: self.spec_file.clone() })
    }

    /// Whether the anchors come from the pretrained weights. Fails if they would come from nowhere.
    pub fn gives_anchors(&self, settings: &Settings, network: &Network) -> Result<bool> {
        let with_anchors = self.pretrained.is_some()
            && settings.cfg.as_os_str().is_empty()
            && settings.hyp.anchors_per_level().is_none();
        if settings.noautoanchor && !with_anchors && matches!(network.spec.anchors, Some(Anchors::Count(_))) {
            return Err(Error::input(
                "`anchors` is only a count, which leaves the sizes to autoanchor; list them, or drop --noautoanchor",
            ));
        }
        Ok(with_anchors)
    }

    /// The first weights, and whether classes were kept by name in them.
    pub fn weights(&self, settings: &Settings, network: &Network) -> Result<(Weights, bool)> {
        let mut has_kept = false;
        let mut weights = fresh_weights(&network.graph, settings.seed);
        let with_anchors = self.gives_anchors(settings, network)?;
        if let Some((pretrained, file)) = &self.pretrained {
            let fresh = weights.clone();
            let copied = network.transfer(&pretrained.weights, &mut weights, with_anchors);
            tracing::info!("Transferred {copied}/{} items from {}", weights.len(), file.display());
            if copied < weights.len() / 2 {
                tracing::warn!("most of the model starts from scratch, because --cfg describes another than --weights");
            }
            has_kept =
                classes::keep_by_name(network, pretrained, &fresh, &mut weights, settings.keep_classes, &self.recipe);
        }
        Ok((weights, has_kept))
    }
}

/// The graph that `--cfg` names: a description, or that of a file of weights.
fn describe(context: Context, cfg: &Path) -> Result<Spec> {
    match cfg.extension().is_some_and(|ending| ending == "pt" || ending == "mpk") {
        true => Ok(checkpoint::load_for_transfer(&context.host.weights_file(cfg)?)?.spec),
        false => families::load_spec(cfg),
    }
}
