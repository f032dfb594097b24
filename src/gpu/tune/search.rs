//! `bench --tune`: times every tile on every convolution shape, and saves the fastest that equals the twin.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::profile::Profiler;
use crate::error::{ErrorKind, Result};
use crate::gpu::compile::Phase;
use crate::gpu::kernel::check::ODD;
use crate::gpu::ops::conv::check::ConvCase;
use crate::gpu::tiling::{Pass, Product, Shape, Tile, Tiles};

/// The tiles that ran on one shape, fastest first, with their seconds.
pub struct Search {
    pub product: Product,
    pub trials: Vec<(Tile, f64)>,
}

impl Profiler {
    /// Returns the file that now holds the choices. `progress` hears how many shapes are done, and of how many.
    pub fn tune(&mut self, progress: &dyn Fn(usize, usize)) -> Result<(PathBuf, Vec<Search>)> {
        let (shapes, mut cases, mut searches) = (self.shapes(), BTreeMap::new(), Vec::new());
        let mut chosen = self.trainer.memory.program.tiles.clone();
        // A GPU lowers its clock while it waits for a compiler, so compile everything first and then warm it up.
        let products = shapes
            .keys()
            .flat_map(|shape| chosen.candidates(shape.pass).into_iter().map(|tile| (shape.on(self.images), tile)));
        super::measure::compile(&self.trainer.memory.queue, &Vec::from_iter(products))?;
        self.compile_data_gradients(&chosen)?;
        self.trainer.retile(chosen.clone(), self.images)?;
        self.step()?;
        for (&shape, steps) in &shapes {
            let mut trials = Vec::new();
            for tile in chosen.candidates(shape.pass) {
                self.try_tile(&chosen, shape, tile)?;
                match self.trainer.memory.queue.time(3, |gpu| self.launch(gpu, &steps[..1])) {
                    Ok(timing) => trials.push((tile, timing.seconds)),
                    Err(error) if error.kind() == ErrorKind::Failed => {
                        tracing::debug!("tile {tile} does not run: {error}")
                    }
                    Err(error) => return Err(error),
                }
            }
            trials.sort_by(|a, b| a.1.total_cmp(&b.1));
            let case = cases.entry(shape.filter).or_insert_with(|| ConvCase::new(shape.filter, ODD));
            let queue = &self.trainer.memory.queue;
            let passes = |&tile: &Tile| {
                let passed = case.difference(queue, shape.pass, tile).is_ok_and(|difference| difference.passed());
                if !passed {
                    tracing::warn!("not using tile {tile} for {shape:?}: it differs from the CPU");
                }
                passed
            };
            match trials.iter().map(|&(tile, _)| tile).find(passes) {
                Some(tile) => chosen.saved.insert(shape, tile),
                None => chosen.saved.remove(&shape),
            };
            searches.push(Search { product: shape.on(self.images), trials });
            progress(searches.len(), shapes.len());
        }
        let file = chosen.file(&self.fingerprint);
        chosen.save(&file)?;
        Ok((file, searches))
    }

    /// Those that take BatchNorm's sums are kernels of their own.
    fn compile_data_gradients(&self, chosen: &Tiles) -> Result<()> {
        let (trainer, images) = (&self.trainer, self.images);
        let steps = &trainer.memory.program.steps;
        trainer.memory.queue.compile(|gpu| {
            for tile in chosen.candidates(Pass::DataGradient) {
                let mut tiles = chosen.clone();
                tiles.saved.extend(steps.iter().filter_map(|step| step.product).map(|shape| (shape, tile)));
                let mut run = trainer.execution(images);
                run.extent.tiles = &tiles;
                steps.iter().filter(|step| step.phase == Phase::DataGradient).for_each(|step| (step.launch)(gpu, &run));
            }
        })
    }

    fn try_tile(&mut self, others: &Tiles, shape: Shape, tile: Tile) -> Result<()> {
        let mut tiles = others.clone();
        tiles.saved.insert(shape, tile);
        self.trainer.retile(tiles, self.images)
    }
}
