//! The time that a run has left: its training, its waits for validation, and the two validations that end it.

use std::time::Instant;

use super::event::Validating;

#[derive(Default)]
pub struct Forecast {
    /// When the first step ended, and how many epochs were done by then. That step may have compiled kernels.
    origin: Option<(Instant, f64)>,
    /// The seconds since then that training has waited for validation.
    waited: f64,
    validation: Option<Validating>,
}

impl Forecast {
    pub fn note_wait(&mut self, seconds: f64) {
        self.waited += seconds;
    }

    pub fn note_validation(&mut self, validation: Validating) {
        self.validation = Some(validation);
    }

    /// Seconds from `now`, when `done` of `epochs` are trained.
    pub fn left(&mut self, done: f64, epochs: usize, now: Instant) -> Option<f64> {
        // A rollback goes back before the origin.
        if self.origin.is_none_or(|(_, done_then)| done_then > done) {
            (self.origin, self.waited) = (Some((now, done)), 0.0);
        }
        let (since, done_then) = self.origin.filter(|(_, done_then)| done > *done_then)?;
        let per_epoch = ((now - since).as_secs_f64() - self.waited).max(0.0) / (done - done_then);
        let validating = self.validation.map_or(0.0, |Validating { seconds, period, overlaps }| {
            let wait = if overlaps { (seconds - per_epoch).max(0.0) } else { seconds };
            // One that overlaps is waited for at the end of the next epoch.
            let waited_for = (done as usize).saturating_sub(usize::from(overlaps));
            let waits = (epochs.saturating_sub(1) / period).saturating_sub(waited_for / period);
            // Nothing trains beside the last epoch's validation, or the final report's.
            waits as f64 * wait + 2.0 * seconds
        });
        Some(per_epoch * (epochs as f64 - done) + validating).filter(|&seconds| seconds > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn time_left_follows_the_pace_since_a_resume() {
        let (mut forecast, start) = (Forecast::default(), Instant::now());
        let mut left = |done, seconds| forecast.left(done, 10, start + Duration::from_secs(seconds));
        assert_eq!(left(4.0, 0), None);
        assert_eq!(left(6.0, 20), Some(40.0));
        assert_eq!(left(3.0, 21), None, "a rollback starts the estimate anew");
        assert_eq!(left(4.0, 26), Some(30.0));
    }

    /// Six epochs of 10 s each, seen halfway through the third.
    #[test]
    fn validation_counts_as_far_as_training_waits_for_it() {
        let left = |seconds, period, overlaps, waited: u64| {
            let (mut forecast, start) = (Forecast::default(), Instant::now());
            forecast.left(0.0, 6, start);
            forecast.note_wait(waited as f64);
            forecast.note_validation(Validating { seconds, period, overlaps });
            forecast.left(2.5, 6, start + Duration::from_secs(25 + waited)).unwrap()
        };
        assert_eq!(left(4.0, 1, true, 0), 35.0 + 8.0);
        // The validations of epochs 2 to 5 each outlast the next epoch by 20 s, as that of epoch 1 has.
        assert_eq!(left(30.0, 1, true, 20), 35.0 + 4.0 * 20.0 + 60.0);
        assert_eq!(left(30.0, 2, true, 0), 35.0 + 2.0 * 20.0 + 60.0);
        assert_eq!(left(4.0, 1, false, 8), 35.0 + 3.0 * 4.0 + 8.0);
    }
}
