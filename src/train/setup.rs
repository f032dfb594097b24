//! From settings to a run that is ready for its first step. All bad input is found here.

use std::sync::Arc;
use std::thread::ScopedJoinHandle;

use super::backend::{self, Backend};
use super::changes::Changes;
use super::context::Context;
use super::digests::Digests;
use super::feed::Feed;
use super::memory::{Need, Room, address_space};
use super::on_burn::OnBurn;
use super::origin::Origin;
use super::progress::{Cursor, Record, Snapshot};
use super::run::{Folder, Network, Ready, Run};
use super::schedule::choose_optimizer;
use super::settings::{Settings, optimizer_name};
use crate::compute::{Compute, EngineKind};
use crate::data::{Claims, DataConfig, Dataset, Division, ScanOptions, Task};
use crate::device::Request;
use crate::error::{Error, Result};
use crate::families::{Architecture, Recipe};
use crate::files::run_folder::RunFolder;
use crate::net::engine::State;
use crate::net::graph::Graph;
use crate::report::{self, Bar};

pub fn new_run<'a>(context: Context<'a>, changes: &Changes) -> Result<Ready<'a>> {
    let (inputs, origin, settings) = Inputs::with_origin(context, changes)?;
    let mut ready = inputs.begin(context, settings, &origin, None)?;
    ready.record.digests = Some(Digests::of(&inputs.dataset));
    let folder = Folder::create(context, &ready.run.settings)?;
    inputs.keep_split(context, &folder, &mut ready.run.settings)?;
    ready.run.folder = Some(folder);
    Ok(ready)
}

/// The device and the dataset, which take the longest to get.
pub struct Inputs {
    compute: Compute,
    pub dataset: Dataset,
}

impl Inputs {
    /// [`Self::load`] for a new run or a search, with what its model is made from.
    pub fn with_origin(context: Context, changes: &Changes) -> Result<(Self, Origin, Settings)> {
        let mut given = changes.provisional()?;
        let vetted = context.host.lacks_dataset(&given.data).then(|| vet(context, changes)).transpose()?;
        let load_origin = || vetted.map_or_else(|| Origin::load(context, changes), Ok);
        let (inputs, (origin, settings)) = Self::load(context, &mut given, load_origin)?;
        let mut settings = Settings { data: given.data, ..settings };
        origin.pin(&mut settings);
        if changes.leaves_optimizer_open(&origin.recipe) {
            inputs.choose_optimizer(changes, &mut settings);
        }
        Ok((inputs, origin, settings))
    }

    fn choose_optimizer(&self, changes: &Changes, settings: &mut Settings) {
        let (given, images) = (settings.hyp.clone(), self.dataset.split(Task::Train).samples.len());
        let updates = choose_optimizer(settings, images, self.dataset.names.len());
        let (optimizer, hyp) = (settings.optimizer, &settings.hyp);
        tracing::info!(
            "Optimiser: {} at lr0 {}, chosen for a run of {updates} {}",
            optimizer_name(optimizer),
            hyp["lr0"],
            if updates == 1 { "update" } else { "updates" }
        );
        for name in ["lr0", "momentum", "warmup_bias_lr"] {
            if changes.hyp.gives(name) && given[name] != hyp[name] {
                tracing::warn!(
                    "{name} {} is ignored, because the automatic optimiser sets it to {}; to use it, name an --optimizer",
                    given[name],
                    hyp[name]
                );
            }
        }
    }

    /// Opens the device while it calls `also` and scans the dataset. Makes `settings.data` absolute.
    pub fn load<T>(context: Context, settings: &mut Settings, also: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let ranks = context.ranks;
        let request = request(context, settings);
        if context.host.lacks_dataset(&settings.data) {
            crate::device::resolve(&request, &crate::compute::find)?;
        }
        let given = &*settings;
        let (compute, files) = std::thread::scope(|scope| {
            let compute = scope.spawn(|| Compute::open(&request));
            // The other ranks then find the downloads and the scan in the cache.
            let files = ranks.leader_first(|| {
                context.host.fetch_dataset(&given.data)?;
                let config = DataConfig::open(&given.data)?;
                let other = also()?;
                let bar = Bar::new("scanning");
                let options = ScanOptions { single_cls: given.single_cls, fraction: given.fraction };
                let progress = |_: &str, done, total| bar.set(done, total);
                let dataset = Dataset::load(&config, &[Task::Train, Task::Val], &options, &progress);
                Ok((config.address, dataset?, other))
            });
            (joined(compute), files)
        });
        let (compute, (data, dataset, other)) = (compute?, files?);
        settings.data = data;
        Ok((Self { compute, dataset }, other))
    }

    /// Saves a validation split that was held out, and makes it the run's dataset.
    pub fn keep_split(&self, context: Context, folder: &Folder, settings: &mut Settings) -> Result<()> {
        let Some(division) = &self.dataset.division else { return Ok(()) };
        folder.writable().map_or(Ok(()), |path| division.save(path))?;
        settings.data = Division::address(&folder.path);
        if context.ranks.gather(division.digest())?.iter().any(|digest| *digest != division.digest()) {
            let data = settings.data.display();
            return Err(Error::input(format!("the ranks have split the dataset differently; give them --data {data}")));
        }
        Ok(())
    }

    /// A run from its first batch, without a folder. `feed` is that of an earlier run on the same images.
    pub fn begin<'a>(
        &self,
        context: Context<'a>,
        settings: Settings,
        origin: &Origin,
        feed: Option<Arc<Feed>>,
    ) -> Result<Ready<'a>> {
        let network = origin.network(&settings, &self.dataset.names)?;
        let run = self.assemble(context, settings, origin.recipe, network, feed, None)?;
        let (mut weights, has_kept_classes) = origin.weights(&run.settings, &run.network)?;
        if !run.settings.noautoanchor {
            let kept = has_kept_classes.then(|| weights.clone());
            run.network.head.fit(run.feed.split(), &run.loss_options(), run.settings.seed, &mut weights);
            if kept.is_some_and(|kept| kept != weights) {
                tracing::warn!(
                    "the kept classes must learn their boxes again for the new anchors; --noautoanchor keeps the old ones"
                );
            }
        }
        let cursor = Cursor { epochs: run.settings.epochs, batches: run.feed.batches(), ..Cursor::default() };
        Ok(Ready { run, start: Snapshot { state: State::fresh(weights).into(), cursor }, record: Record::default() })
    }

    /// Fits the settings to the network and the device, and says what the run is. `kept` is from its earlier part.
    pub fn assemble<'a>(
        &self,
        context: Context<'a>,
        mut settings: Settings,
        recipe: Recipe,
        network: Network,
        feed: Option<Arc<Feed>>,
        kept: Option<backend::Kept>,
    ) -> Result<Run<'a>> {
        fit_to_graph(&mut settings, &network.graph)?;
        check_share(context, &settings)?;
        let backend = match settings.engine.unwrap_or_default() {
            EngineKind::Own => backend::open(&self.compute, &settings, &network.spec, kept)?,
            EngineKind::Burn => Box::new(OnBurn::open(&self.compute, backend::cpu_validator(&settings))?),
        };
        let (ranks, images) = (context.ranks, self.dataset.split(Task::Train).samples.len());
        let on_cpu = (!backend.is_gpu()).then(|| {
            (
                Need::of(&network.graph, &settings, self.dataset.split(Task::Train)),
                Room::of_this_machine(ranks.local_count),
            )
        });
        if settings.batch_size == -1 {
            let room_for = on_cpu.as_ref().map_or(usize::MAX, |(need, room)| need.largest_batch(*room));
            let own = largest_batch(&*backend, &network, &settings, images.div_ceil(ranks.count)).min(room_for);
            let total = ranks.gather(own)?.into_iter().min().unwrap_or(own) * ranks.count;
            tracing::info!("Batch size {total} is the largest that suits this device and dataset");
            settings.batch_size = total as i64;
        }
        let mut claims = Claims { ranks: ranks.local_count, training: 0, address_space: address_space() };
        if let Some((need, room)) = on_cpu {
            let images = settings.batch().min(images).div_ceil(ranks.count);
            need.check(images, room)?;
            claims.training = need.bytes(images);
        }
        let is_first = feed.is_none();
        let feed =
            feed.unwrap_or_else(|| Feed::new(&self.dataset, &settings, &network.graph, recipe.pipeline, claims).into());
        let run = Run { context, settings, recipe, network, feed, backend, folder: None };
        if is_first {
            report::introduce(&run.about()?);
        }
        Ok(run)
    }
}

fn request(context: Context, settings: &Settings) -> Request {
    let local_rank = (context.ranks.count > 1).then_some(context.ranks.local_rank);
    Request { device: settings.device.clone(), api: settings.api, local_rank }
}

/// Finds what is wrong with the settings of a new run without its dataset, which may take hours to download.
fn vet(context: Context, changes: &Changes) -> Result<(Origin, Settings)> {
    let given = changes.provisional()?;
    crate::device::resolve(&request(context, &given), &crate::compute::find)?;
    check_share(context, &given)?;
    if context.ranks.leads() {
        RunFolder::check(&given.project().join(&given.name))?;
    }
    let (origin, mut settings) = Origin::load(context, changes)?;
    let network = origin.network(&settings, &[String::new()])?;
    origin.gives_anchors(&settings, &network)?;
    fit_to_graph(&mut settings, &network.graph)?;
    Ok((origin, settings))
}

fn check_share(context: Context, settings: &Settings) -> Result<()> {
    match context.ranks.count {
        count if settings.batch_size != -1 && settings.batch() < count => {
            Err(Error::input(format!("--batch-size is the total of all {count} ranks; use {count} or more")))
        }
        _ => Ok(()),
    }
}

fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn fit_to_graph(settings: &mut Settings, graph: &Graph) -> Result<()> {
    let multiple = graph.size_multiple();
    let imgsz = settings.imgsz.next_multiple_of(multiple).max(2 * multiple);
    if imgsz != settings.imgsz {
        let given = std::mem::replace(&mut settings.imgsz, imgsz);
        tracing::warn!("--imgsz {given} becomes {imgsz}: this model takes multiples of {multiple}, from two up");
    }
    let layers = graph.layers();
    let frozen = settings.frozen_layers(layers);
    if frozen.iter().any(|&layer| layer >= layers) || (0..layers).all(|layer| frozen.contains(&layer)) {
        let last = layers - 1;
        return Err(Error::input(format!(
            "--freeze: the model has the layers 0 to {last}; name only those, and leave at least one to train"
        )));
    }
    Ok(())
}

/// The automatic batch of one device: the most images, up to `images`, that it is predicted to hold and gain from.
pub fn largest_batch(backend: &dyn Backend, model: &Architecture, settings: &Settings, images: usize) -> usize {
    backend.room_for(model, images.min(backend.largest_useful_batch()), settings.largest_size(&model.graph))
}
