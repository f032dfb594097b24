//! The operations that a plan is made of. None depends on the batch's size or shape.

use crate::kernels::spatial::Source;
use crate::kernels::tile::Pass;

/// Some columns of one of the plan's tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub tensor: usize,
    pub offset: usize,
    pub columns: usize,
}

impl Place {
    pub fn part(self, first: usize, columns: usize) -> Self {
        Self { tensor: self.tensor, offset: self.offset + first, columns }
    }
}

/// `unit` is an index into the layout's units, and `z` columns of that unit's product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    ReadImages {
        to: Place,
    },
    /// With `sum`, it leaves totals for `Statistics`.
    Convolve {
        unit: usize,
        from: Place,
        z: Place,
        sum: bool,
    },
    Statistics {
        unit: usize,
    },
    Activate {
        unit: usize,
        z: Place,
        residual: Option<Place>,
        to: Place,
    },
    Resample {
        source: Source,
        from: Place,
        to: Place,
        choices: Option<Place>,
        add: bool,
    },
    CountMatches {
        unit: usize,
    },
    Loss {
        unit: usize,
        logits: Place,
        gradient: Place,
    },
    TotalLoss,
    /// Without `z` these are the sums for a head's bias.
    GradientSums {
        unit: usize,
        gradient: Place,
        z: Option<Place>,
    },
    GradientMeans {
        unit: usize,
        first: usize,
        columns: usize,
    },
    /// From here on `z` holds its own gradient.
    InputGradient {
        unit: usize,
        gradient: Place,
        z: Place,
    },
    WeightGradient {
        unit: usize,
        input: Place,
        z: Place,
    },
    DataGradient {
        unit: usize,
        z: Place,
        to: Place,
        add: bool,
    },
}

impl Step {
    /// All that the step reads or writes.
    pub fn places(self) -> impl Iterator<Item = Place> {
        let places = match self {
            Self::Statistics { .. } | Self::CountMatches { .. } | Self::TotalLoss | Self::GradientMeans { .. } => {
                [None; 3]
            }
            Self::ReadImages { to } => [Some(to), None, None],
            Self::Activate { z, residual, to, .. } => [Some(z), residual, Some(to)],
            Self::Resample { from, to, choices, .. } => [Some(from), Some(to), choices],
            Self::GradientSums { gradient, z, .. } => [Some(gradient), z, None],
            Self::Loss { logits, gradient, .. } => [Some(logits), Some(gradient), None],
            Self::InputGradient { gradient, z, .. } => [Some(gradient), Some(z), Some(z)],
            Self::Convolve { from: other, z, .. } | Self::WeightGradient { input: other, z, .. } => {
                [Some(other), Some(z), None]
            }
            Self::DataGradient { z, to, add, .. } => [Some(z), Some(to), add.then_some(to)],
        };
        places.into_iter().flatten()
    }

    /// The unit and pass, if the step is a matrix product.
    pub fn product(self) -> Option<(usize, Pass)> {
        match self {
            Self::Convolve { unit, .. } => Some((unit, Pass::Forward)),
            Self::DataGradient { unit, .. } => Some((unit, Pass::DataGradient)),
            Self::WeightGradient { unit, .. } => Some((unit, Pass::WeightGradient)),
            _ => None,
        }
    }
}
