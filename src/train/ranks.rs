//! This process's place among those that train together, and the few ways in which they talk.
//!
//! Every rank must make the same calls in the same order. A process on its own is one rank, for which they are free.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::net::engine::Collective;

/// A channel among all ranks, used by one thread of each.
pub trait Link: Collective {
    /// Every rank's bytes, in the order of the ranks.
    fn gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>>;
}

#[derive(Clone)]
pub struct Ranks {
    pub rank: usize,
    pub count: usize,
    /// This rank's place among those on its machine, and how many they are.
    pub local_rank: usize,
    pub local_count: usize,
    /// One for the thread that trains and one for the thread that validates.
    pub links: Option<[Arc<dyn Link>; 2]>,
}

impl Ranks {
    pub const ALONE: Self = Self { rank: 0, count: 1, local_rank: 0, local_count: 1, links: None };

    /// The first rank is the one that writes the run folder.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// The same ranks, for the thread that validates.
    pub fn beside(&self) -> Self {
        Self { links: self.links.clone().map(|[first, second]| [second, first]), ..*self }
    }

    pub fn collective(&self) -> Option<Arc<dyn Collective>> {
        self.links.as_ref().map(|[link, _]| link.clone() as Arc<dyn Collective>)
    }

    /// This rank's share of `threads` that its machine has to give.
    pub fn share_of(&self, threads: usize) -> usize {
        (threads / self.local_count).max(1)
    }

    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        self.links.as_ref().map_or(Ok(()), |[link, _]| link.sum(values))
    }

    /// For each flag, whether any rank has set it.
    pub fn any<const N: usize>(&self, flags: [bool; N]) -> Result<[bool; N]> {
        let mut counts = flags.map(f32::from);
        self.sum(&mut counts)?;
        Ok(counts.map(|count| count > 0.0))
    }

    /// Returns once every rank has come this far.
    pub fn meet(&self) -> Result<()> {
        self.sum(&mut [0.0])
    }

    /// Every rank's value, in the order of the ranks.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some([link, _]) = &self.links else { return Ok(vec![value]) };
        let garbled = |cause: &dyn std::fmt::Display| {
            Error::failed(format!("the ranks cannot understand each other: {cause}; run the same build on each"))
        };
        let all = link.gather(rmp_serde::to_vec(&value).map_err(|cause| garbled(&cause))?)?;
        all.iter().map(|bytes| rmp_serde::from_slice(bytes).map_err(|cause| garbled(&cause))).collect()
    }

    /// The first rank's value.
    pub fn leaders<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<T> {
        Ok(self.gather(value)?.swap_remove(0))
    }

    /// Does `work` on the first rank, and only then on the others.
    pub fn leader_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.leads() {
            work().and_then(|value| self.meet().map(|()| value))
        } else {
            self.meet().and_then(|()| work())
        }
    }

    /// Overwrites `values` with the first rank's.
    pub fn follow(&self, values: &mut [f32]) -> Result<()> {
        if !self.leads() {
            values.fill(0.0);
        }
        self.sum(values)
    }
}
