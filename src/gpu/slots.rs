//! Which buffer each tensor of a plan lives in. Tensors that are never alive together share one.

use super::steps::{Place, Step};
use crate::kernels::view::Grid;

/// A matrix with a row per cell.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// Image pixels per cell, along one side.
    pub stride: usize,
    pub width: usize,
    /// In one value.
    pub bytes: usize,
}

impl Tensor {
    pub fn size(self, images: Grid) -> usize {
        images.over(self.stride).pixels() * self.width * self.bytes
    }
}

pub struct Slots {
    /// The slot of each tensor.
    pub of: Vec<usize>,
    /// The largest tensor in each slot.
    pub largest: Vec<Tensor>,
}

impl Slots {
    /// `outputs` stay alive after the last step.
    pub fn assign(steps: &[Step], tensors: &[Tensor], outputs: &[Place]) -> Self {
        // Sizes keep their order at every image size, so any will do for comparing them.
        let size = |tensor: Tensor| tensor.size(Grid { batch: 1, height: 1 << 10, width: 1 << 10 });
        let mut last_use = vec![0; tensors.len()];
        for (time, step) in steps.iter().enumerate() {
            step.places().for_each(|place| last_use[place.tensor] = time);
        }
        outputs.iter().for_each(|place| last_use[place.tensor] = usize::MAX);

        let mut slots = Self { of: vec![usize::MAX; tensors.len()], largest: Vec::new() };
        let mut busy_until: Vec<usize> = Vec::new();
        for (time, step) in steps.iter().enumerate() {
            for Place { tensor, .. } in step.places() {
                if slots.of[tensor] != usize::MAX {
                    continue;
                }
                // The tightest free slot that fits, else the largest, which grows.
                let needed = size(tensors[tensor]);
                let fit =
                    |&slot: &usize| (size(slots.largest[slot]) < needed, size(slots.largest[slot]).abs_diff(needed));
                let free = (0..busy_until.len()).filter(|&slot| busy_until[slot] < time).min_by_key(fit);
                let slot = free.unwrap_or_else(|| {
                    slots.largest.push(tensors[tensor]);
                    busy_until.push(0);
                    busy_until.len() - 1
                });
                if size(slots.largest[slot]) < needed {
                    slots.largest[slot] = tensors[tensor];
                }
                (slots.of[tensor], busy_until[slot]) = (slot, last_use[tensor]);
            }
        }
        slots
    }
}
