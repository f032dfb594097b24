//! Every engine, behind one face.

use crate::families::Settings;
use crate::gpu::{self, Kernels, test_gpu};
use crate::net::engine::{Engine, Forward, State};
use crate::net::graph::Graph;
use crate::net::weights::Weights;
use crate::tensor::{CpuBackend, cpu_engine, cpu_forward};

/// The CPU, or one path of the test adapter.
pub struct Backend(Option<Kernels>);

impl Backend {
    pub const CPU: Self = Self(None);

    pub fn gpu_paths() -> Vec<Self> {
        let gpu = test_gpu();
        gpu::paths(&gpu.profile, true, true).into_iter().map(|path| Self(Kernels::by_rule(&gpu, path).ok())).collect()
    }

    pub fn is_mixed(&self) -> bool {
        self.0.as_ref().is_some_and(|kernels| kernels.path().mixed)
    }

    pub fn forward(&self, graph: &Graph, weights: &Weights) -> Box<dyn Forward> {
        match &self.0 {
            Some(kernels) => kernels.inference(graph, weights).unwrap(),
            None => cpu_forward(CpuBackend::NdArray, graph, weights).unwrap(),
        }
    }

    /// With a loss scale that does not overflow, as the usual first one may.
    pub fn engine(&self, graph: &Graph, weights: &Weights, settings: &Settings) -> Box<dyn Engine> {
        let state = State { loss_scale: 64.0, ..State::fresh(weights.clone()) };
        match &self.0 {
            Some(kernels) => kernels.trainer(graph, &state, settings).unwrap(),
            None => cpu_engine(graph, &state, settings).unwrap(),
        }
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.as_ref().map_or("the CPU".into(), |kernels| kernels.path().to_string()).fmt(f)
    }
}
