//! Remarks on how a run is going. Each is made once.

use std::time::Duration;

use super::progress::{Cursor, Record};
use super::run::Run;
use super::settings::ValDevice;
use crate::eval;

/// A model from scratch can take this many epochs, and its whole warm-up, to find anything.
const SLOW_START: usize = 10;

#[derive(Default)]
pub struct Advice {
    stepped: bool,
    waited: Duration,
    told_of_waiting: bool,
    told_of_zero: bool,
}

impl Advice {
    pub fn has_stepped(&self) -> bool {
        self.stepped
    }

    pub fn after_step(&mut self, run: &Run) {
        if !std::mem::replace(&mut self.stepped, true) && run.folder.is_some() {
            tracing::info!("First step done {:.2} s after launch", run.context.launched.elapsed().as_secs_f64());
        }
    }

    /// An epoch trained for `training`, and took `in_all` with the wait for the validation before it.
    pub fn after_epoch(&mut self, run: &Run, record: &Record, cursor: &Cursor, training: Duration, in_all: Duration) {
        let waited = in_all - training;
        let on_cpu_beside_gpu = run.backend.is_gpu() && run.settings.val_device != ValDevice::Gpu;
        if on_cpu_beside_gpu && waited > training / 4 && record.rows.last().is_some_and(|row| row.validated) {
            self.waited += waited;
            if self.waited > Duration::from_secs(1) && !std::mem::replace(&mut self.told_of_waiting, true) {
                tracing::warn!(
                    "validation on the CPU is the bottleneck: the GPU trained for {:.1} s, then waited {:.1} s for it; \
                     use --val-device gpu, or validate less often with --val-period",
                    training.as_secs_f64(),
                    waited.as_secs_f64()
                );
            }
        }
        let had_time = cursor.epoch >= SLOW_START && cursor.epoch * cursor.batches > run.schedule(cursor).warmup_end();
        if had_time && record.has_learned_nothing(run.recipe.rules) && !std::mem::replace(&mut self.told_of_zero, true)
        {
            warn_of_zero_map(cursor.epoch);
        }
    }
}

pub fn warn_of_zero_map(epochs: usize) {
    tracing::warn!(
        "mAP is still 0 after {epochs} epochs. The likely causes:\n  \
         - labels that miss their objects: look at train_batch0.jpg, and run `yolotrain check`\n  \
         - too short a run from scratch: start from pretrained --weights, or raise --epochs\n  \
         - objects of only a few pixels: raise --imgsz\n  \
         - other class numbers in the validation labels than in the training labels\n  \
         - a GPU that computes wrong numbers: run `yolotrain doctor`, or try --no-amp"
    );
}

/// Says at the start what about the settings may surprise.
pub fn before_training(run: &Run, cursor: &Cursor) {
    let settings = &run.settings;
    let warmup = run.schedule(cursor).warmup_end();
    let batches = cursor.epochs * cursor.batches;
    if batches <= warmup && settings.time.is_none() {
        tracing::warn!(
            "the run's {batches} batches end within the warm-up of {warmup}, so the learning rate never reaches lr0; \
             raise --epochs for a good model"
        );
    }
    let max_det = eval::max_det_for(&run.feed.validation.source.split);
    if settings.max_det.is_none() && max_det > eval::USUAL_MAX_DET {
        tracing::info!("Validating with --max-det {max_det}, to fit the image with the most labels");
    }
    if settings.rect && settings.image_weights {
        tracing::warn!("--rect is ignored, because --image-weights draws the images in another order");
    }
    if settings.mosaic_ends(cursor.epochs) == Some(0) && settings.hyp["mosaic"] > 0.0 && settings.time.is_none() {
        tracing::info!("No epoch has mosaic, since --close-mosaic is {}", settings.close_mosaic);
    }
    if settings.label_smoothing > 0.0 && !run.recipe.smooths_labels {
        tracing::warn!("--label-smoothing is ignored, because the loss of {} has none", run.recipe.title);
    }
    if settings.sync_bn && run.context.ranks.count == 1 {
        tracing::warn!("--sync-bn does nothing with a single rank");
    }
}
