//! Which buffer each tensor of a plan lives in. Tensors that are never alive together share one.

use super::{Extent, Place, Step, Tensor};
use crate::gpu::kernel::view::Grid;
use crate::gpu::tiling::Tiles;

/// Scratch space stays reserved for this many more steps, so that the next to need some can run beside its last user.
const LINGERING_STEPS: usize = 12;

pub struct Slots {
    /// The slot of each tensor, or [`usize::MAX`] if no step touches it.
    pub of: Vec<usize>,
    count: usize,
}

struct Slot {
    bytes: usize,
    is_scratch: bool,
    busy_until: usize,
}

impl Slots {
    /// `outputs` stay alive after the last step.
    pub fn assign(steps: &[Step], tensors: &[Tensor], outputs: &[Place], tiles: &Tiles) -> Self {
        // Any batch can use the slots that suit a typical one.
        let typical = Extent { images: Grid { batch: 8, height: 768, width: 768 }, labels: 1024, tiles };
        let mut last_use = vec![0; tensors.len()];
        for (time, step) in steps.iter().enumerate() {
            step.places.iter().for_each(|place| last_use[place.tensor] = time);
        }
        outputs.iter().for_each(|place| last_use[place.tensor] = steps.len());

        let (mut of, mut slots) = (vec![usize::MAX; tensors.len()], Vec::<Slot>::new());
        for (time, step) in steps.iter().enumerate() {
            for &Place { tensor, .. } in &step.places {
                if of[tensor] != usize::MAX {
                    continue;
                }
                // The tightest free slot that fits, else the largest, which grows.
                let (needed, is_scratch) =
                    (tensors[tensor].bytes(typical), matches!(tensors[tensor], Tensor::Scratch(_)));
                let free =
                    slots.iter().enumerate().filter(|(_, it)| it.busy_until < time && it.is_scratch == is_scratch);
                let best = free.min_by_key(|(_, slot)| (slot.bytes < needed, slot.bytes.abs_diff(needed)));
                of[tensor] = best.map_or(slots.len(), |(index, _)| index);
                if of[tensor] == slots.len() {
                    slots.push(Slot { bytes: 0, is_scratch, busy_until: 0 });
                }
                let slot = &mut slots[of[tensor]];
                slot.bytes = slot.bytes.max(needed);
                slot.busy_until = last_use[tensor] + if is_scratch { LINGERING_STEPS } else { 0 };
            }
        }
        Self { of, count: slots.len() }
    }

    /// Of each slot.
    pub fn bytes(&self, tensors: &[Tensor], extent: Extent) -> Vec<usize> {
        let mut bytes = vec![0; self.count];
        for (tensor, &slot) in tensors.iter().zip(&self.of).filter(|&(_, &slot)| slot != usize::MAX) {
            bytes[slot] = bytes[slot].max(tensor.bytes(extent));
        }
        bytes
    }
}
