//! One step of a plan: a few launches, and what the planner must know about them.

use super::{Execution, Partial, Place};
use crate::gpu::runtime::Launcher;
use crate::gpu::tiling::Shape;

/// What `bench` counts a step's time under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Forward,
    NormForward,
    Moving,
    Depthwise,
    Attention,
    Loss,
    NormBackward,
    DataGradient,
    WeightGradient,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "convolution forward",
            Self::NormForward => "BatchNorm and SiLU forward",
            Self::Moving => "input, upsampling and pooling",
            Self::Depthwise => "depthwise convolution",
            Self::Attention => "attention",
            Self::Loss => "loss",
            Self::NormBackward => "BatchNorm and SiLU backward",
            Self::DataGradient => "convolution data gradient",
            Self::WeightGradient => "convolution weight gradient",
        }
    }
}

type Launch = Box<dyn Fn(&Launcher, &Execution) + Send + Sync>;

pub struct Step {
    pub phase: Phase,
    /// All that it reads or writes. A place that it does both to is listed twice.
    pub places: Vec<Place>,
    /// The convolution, if it is one whose tile can be chosen.
    pub product: Option<Shape>,
    /// Under `--sync-bn`, what must be summed over the ranks before it runs.
    pub shared: Option<Partial>,
    pub launch: Launch,
}

impl Step {
    pub fn new(
        phase: Phase,
        places: impl IntoIterator<Item = Place>,
        launch: impl Fn(&Launcher, &Execution) + Send + Sync + 'static,
    ) -> Self {
        Self { phase, places: places.into_iter().collect(), product: None, shared: None, launch: Box::new(launch) }
    }

    pub fn after_summing(self, partial: Partial) -> Self {
        Self { shared: Some(partial), ..self }
    }
}
