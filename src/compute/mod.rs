//! Where the work runs: the CPU, or the fastest kernels that a GPU is seen to compute right with.
//!
//! The `ladder` decides from answers to `question`s, which a `prober` has a child process work out, since a driver may
//! crash or hang. `verdicts` remembers the answers for each device and driver.

mod examination;
mod ladder;
mod prober;
mod question;
mod trial;
mod verdicts;

use std::sync::OnceLock;

pub use examination::{Work, time_step};
pub use ladder::{Chosen, Wish};
pub use prober::{CHILD_FLAG, allow_child, serve};
pub use question::{Answer, Job, Question};
pub use trial::{Trial, Verdict, synthetic_batch};
pub use verdicts::forget;

use crate::device::{self, Api, Description, Request, Target};
use crate::error::{Error, Result};
use crate::gpu::{Gpu, Kernels};
use verdicts::Verdicts;

/// How long a submission should take. Watchdogs reset a GPU after 2 s, and the desktop waits for each one.
const SUBMISSION_SECONDS: f64 = 0.05;

/// Whose kernels train.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    #[default]
    Own,
    Burn,
}

#[derive(Clone)]
pub enum Compute {
    Cpu,
    Gpu(Box<Card>),
}

/// A GPU that has been chosen, but not how to reach it.
#[derive(Clone)]
pub struct Card {
    pub first: Target,
    api: Option<Api>,
}

/// The adapters of an API. Unless its drivers loaded the last time, a child process tries them first.
pub fn find(api: Api) -> Vec<Description> {
    static STARTS: [OnceLock<bool>; 3] = [const { OnceLock::new() }; 3];
    let starts = STARTS[api as usize].get_or_init(|| {
        verdicts::starting(api, |started_before| {
            if !started_before && let Some(reason) = prober::try_api(api) {
                tracing::warn!("not using {api}: while it listed the GPUs, {reason}; update or remove that driver");
                return false;
            }
            device::find(api);
            true
        })
    });
    if *starts { device::find(api) } else { Vec::new() }
}

impl Compute {
    pub fn open(request: &Request) -> Result<Self> {
        let Some(first) = device::select(request, &find)? else {
            prober::dismiss();
            return Ok(Self::Cpu);
        };
        // Opening takes a moment, which the caller may be spending on something else now.
        if Verdicts::of(&first).has_a_pass() {
            Gpu::open(&first)?;
        }
        Ok(Self::Gpu(Card { first, api: request.api }.into()))
    }
}

impl Card {
    /// Each way to reach the card, best first.
    pub fn ways(&self) -> impl Iterator<Item = Target> {
        device::ways_to(&self.first, self.api, &find)
    }

    /// Opens the fastest kernels that pass the check. What an earlier part of the run had `chosen` comes first.
    pub fn kernels(&self, wish: &Wish, chosen: Option<&Chosen>) -> Result<(Kernels, Chosen)> {
        let ask = |target: &Target, question: &Question| {
            Verdicts::of(target).answer(question, || prober::ask(target, question))
        };
        let found = ladder::climb(&|| Box::new(self.ways()), wish, chosen, &ask);
        prober::dismiss();
        let (target, chosen) = found?.ok_or_else(|| {
            Error::failed(format!(
                "{} does not compute this model correctly in any way; update its driver, try another --api or \
                 --device, or train slowly with --engine burn, and report what `yolotrain doctor --report FILE` writes",
                self.first.description
            ))
        })?;
        if target.lacks_dxc() {
            tracing::warn!(
                "dxcompiler.dll is missing, so DX12 has no f16 and takes half a minute to compile on every start; put \
                 the one from the release archive beside yolotrain.exe"
            );
        }
        let flops = submission_flops(chosen.flops_per_second, Verdicts::of(&target).losses());
        Ok((Kernels::new(&Gpu::open(&target)?, &chosen.selection, Some(flops))?, chosen))
    }
}

/// Works the answer out afresh, and leaves the remembered verdicts alone.
pub fn ask(target: &Target, question: &Question) -> Result<Answer> {
    prober::ask(target, question)
}

/// Makes later runs on this device send it smaller submissions.
pub fn note_lost_device(target: &Target) {
    Verdicts::of(target).count_loss();
}

/// Each time that a device was lost quarters its submissions, down to a 64th.
fn submission_flops(flops_per_second: f64, losses: u32) -> usize {
    (flops_per_second * SUBMISSION_SECONDS) as usize >> (2 * losses.min(3))
}

#[test]
fn submissions_follow_the_measured_speed_and_shrink_after_each_lost_device() {
    assert_eq!([3e11, 6e13].map(|speed| submission_flops(speed, 0)), [15_000_000_000, 3_000_000_000_000]);
    assert_eq!([1, 2, 3, 9].map(|losses| submission_flops(1280.0, losses)), [16, 4, 1, 1]);
}
