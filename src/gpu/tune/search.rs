//! `bench --tune`: times every tile on every convolution shape, and saves the fastest that equals the twin.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::profile::Profiler;
use super::vet::{check_overflow, compile_checks};
use crate::error::{ErrorKind, Result};
use crate::gpu::kernel::check::ODD;
use crate::gpu::ops::conv::check::ConvCase;
use crate::gpu::tiling::{Product, Shape, Tile, Tiles};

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
        // The GPU slows down whenever it waits, so all compiling comes before the timing, and all comparing after it.
        self.compile_candidates(&chosen)?;
        self.trainer.retile(chosen.clone(), self.images)?;
        self.warm_up()?;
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
            searches.push(Search { product: shape.on(self.images), trials });
            progress(searches.len(), shapes.len());
        }
        let queue = &self.trainer.memory.queue;
        let firsts = searches.iter().filter_map(|search| Some((search.product, search.trials.first()?.0)));
        compile_checks(queue, &Vec::from_iter(firsts))?;
        for (&shape, Search { trials, .. }) in shapes.keys().zip(&searches) {
            let case = cases.entry(shape.filter).or_insert_with(|| ConvCase::new(shape.filter, ODD));
            let passes = |&tile: &Tile| {
                let passed = case.difference(queue, shape.pass, tile).is_ok_and(|difference| difference.passed())
                    && check_overflow(queue, shape.pass, tile).is_ok();
                if !passed {
                    tracing::warn!("not using tile {tile} for {shape:?}: it differs from the CPU");
                }
                passed
            };
            match trials.iter().map(|&(tile, _)| tile).find(passes) {
                Some(tile) => chosen.saved.insert(shape, tile),
                None => chosen.saved.remove(&shape),
            };
        }
        let file = chosen.file(&self.fingerprint);
        chosen.save(&file)?;
        Ok((file, searches))
    }

    fn compile_candidates(&self, chosen: &Tiles) -> Result<()> {
        let (trainer, images) = (&self.trainer, self.images);
        trainer.memory.queue.compile(|gpu| {
            for (shape, steps) in self.shapes() {
                for tile in chosen.candidates(shape.pass) {
                    let mut tiles = chosen.clone();
                    tiles.saved.insert(shape, tile);
                    let mut run = trainer.execution(images);
                    run.extent.tiles = &tiles;
                    (trainer.memory.program.steps[steps[0]].launch)(gpu, &run);
                }
            }
        })
    }

    fn try_tile(&mut self, others: &Tiles, shape: Shape, tile: Tile) -> Result<()> {
        let mut tiles = others.clone();
        tiles.saved.insert(shape, tile);
        self.trainer.retile(tiles, self.images)
    }
}
