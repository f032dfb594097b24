//! The engine as the loop sees it: whole batches go in, even when only pieces of them fit, and mean losses come out.

use std::collections::VecDeque;

use super::progress::{Cursor, Snapshot};
use super::run::Run;
use crate::error::Result;
use crate::net::batch::{Batch, Images, Target};
use crate::net::engine::{Engine, State, Update};
use crate::net::params::Role;
use crate::net::weights::{Weights, first_non_finite};

pub struct Stepper {
    pub engine: Box<dyn Engine>,
    /// The most images that the engine gets at once.
    limit: usize,
    /// For each piece whose losses are still to come, its share of its batch.
    shares: VecDeque<f64>,
    /// Turns the engine's losses into those of the whole batch, as logs show them.
    loss_factor: f64,
}

impl Stepper {
    pub fn new(run: &Run, snapshot: &Snapshot, limit: usize) -> Result<Self> {
        let settings = run.engine_settings(&snapshot.state.model);
        // A snapshot holds the gradients of all ranks together, so only one of them may take those back.
        let engine = if run.context.ranks.leads() {
            run.backend.engine(&run.network.graph, &snapshot.state, &settings)?
        } else {
            let state = State { gradients: Weights::new(), ..State::clone(&snapshot.state) };
            run.backend.engine(&run.network.graph, &state, &settings)?
        };
        let parts = if settings.sync_bn { run.context.ranks.count } else { 1 };
        Ok(Self { engine, limit, shares: VecDeque::new(), loss_factor: parts as f64 / f64::from(run.quad_gain()) })
    }

    /// Adds the batch's gradients, and then makes the update if there is one. Gradients are sums over images, so a
    /// batch's pieces add up to the whole.
    pub fn step(&mut self, batch: &Batch, update: Option<Update>) -> Result<()> {
        let count = batch.images.count;
        let pieces = count.div_ceil(self.limit).max(1);
        for index in 0..pieces {
            let piece = (pieces > 1).then(|| piece(batch, index * count / pieces, (index + 1) * count / pieces));
            self.shares.push_back(piece.as_ref().map_or(1.0, |piece| piece.images.count as f64 / count as f64));
            if update.is_some() && index + 1 == pieces {
                self.engine.expect_update();
            }
            self.engine.accumulate(piece.as_ref().unwrap_or(batch))?;
        }
        update.map_or(Ok(()), |update| self.engine.update(&update))
    }

    /// Adds the losses that have arrived to the cursor's, and returns whether they were all finite.
    /// With `wait` this is a device read.
    pub fn collect_losses(&mut self, cursor: &mut Cursor, wait: bool) -> Result<bool> {
        for losses in self.engine.take_losses(wait)? {
            let share = self.shares.pop_front().unwrap_or(1.0);
            for (sum, loss) in cursor.loss_sum.iter_mut().zip(losses) {
                *sum += share * self.loss_factor * f64::from(loss);
            }
            cursor.loss_count += share;
        }
        Ok(cursor.loss_sum.iter().all(|sum| sum.is_finite()))
    }

    /// A device read, and the same on every rank. `None` if a loss or a weight is not finite.
    pub fn snapshot(&mut self, run: &Run, cursor: &mut Cursor) -> Result<Option<Snapshot>> {
        let losses_are_finite = self.collect_losses(cursor, true)?;
        let mut state = self.engine.state()?;
        let kept = [&state.model, &state.ema, &state.first_moment, &state.second_moment];
        if run.context.ranks.any([!(losses_are_finite && kept.into_iter().find_map(first_non_finite).is_none())])?
            == [true]
        {
            return Ok(None);
        }
        if run.context.ranks.count > 1 {
            join_ranks(run, &mut state, cursor)?;
        }
        // Mixed precision overflows now and then by design, and the next update would drop these gradients.
        if first_non_finite(&state.gradients).is_some() {
            state.gradients.clear();
        }
        Ok(Some(Snapshot { state: state.into(), cursor: *cursor }))
    }
}

/// Makes one state of what differs between ranks: gradients, BatchNorm statistics, losses and clocks.
fn join_ranks(run: &Run, state: &mut State, cursor: &mut Cursor) -> Result<()> {
    for gradient in state.gradients.values_mut() {
        run.context.ranks.sum(&mut gradient.values)?;
    }
    for statistic in run.network.graph.params.iter().filter(|param| param.role == Role::Statistic) {
        for tensor in [&mut state.model, &mut state.ema].into_iter().filter_map(|it| it.get_mut(&statistic.name)) {
            run.context.ranks.follow(&mut tensor.values)?;
        }
    }
    let all = run.context.ranks.gather(*cursor)?;
    let mean = |term: usize| all.iter().map(|cursor| cursor.loss_sum[term]).sum::<f64>() / all.len() as f64;
    *cursor = Cursor { loss_sum: [0, 1, 2].map(mean), ..all[0] };
    Ok(())
}

/// Images `start` up to `end`, with their labels.
fn piece(batch: &Batch, start: usize, end: usize) -> Batch {
    let Images { height, width, .. } = batch.images;
    let pixels = batch.images.pixels[start * height * width * 3..end * height * width * 3].to_vec();
    let targets = batch.targets.iter().filter(|target| (start..end).contains(&(target.image as usize)));
    let targets = targets.map(|target| Target { image: target.image - start as u32, ..*target }).collect();
    Batch { images: Images { count: end - start, height, width, pixels }, targets }
}
