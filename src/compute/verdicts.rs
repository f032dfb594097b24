//! The answers that a device has given, a file each in the cache. Failing to keep one only means asking again.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use super::question::{Answer, Job, Question};
use crate::device::{Api, Target};
use crate::error::{Error, Result};
use crate::files::{atomic, folders};
use crate::gpu::runtime::build_id;
use crate::net::chains::Fusions;
use crate::net::engine::Optimizer;

fn root() -> PathBuf {
    folders::cache_dir().join("verdicts")
}

fn name(key: &str) -> String {
    format!("{:032x}", xxh3_128(key.as_bytes()))
}

/// Forgets every verdict, timing and lost device.
pub fn forget() -> Result<()> {
    match fs::remove_dir_all(root()) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::writing(&root(), cause)),
        Ok(()) | Err(_) => Ok(()),
    }
}

/// Tells `start` whether the API started the last time. The record is away meanwhile, so a crash takes it along.
pub fn starting(api: Api, start: impl FnOnce(bool) -> bool) -> bool {
    let record = root().join(format!("{api} starts"));
    let started = start(fs::remove_file(&record).is_ok());
    if started {
        let _ = fs::create_dir_all(root()).and_then(|()| fs::write(record, ""));
    }
    started
}

/// Those of one device, driver, API and shader language.
pub struct Verdicts {
    device: PathBuf,
    /// Another build has other kernels.
    answers: PathBuf,
    /// Those that models are built with here. None if the switch cannot be read, which building a model reports.
    fusions: Option<Fusions>,
}

impl Verdicts {
    pub fn of(target: &Target) -> Self {
        Self::at(&root().join(name(&format!("{} {:?}", target.description.fingerprint(), target.profile))))
    }

    fn at(device: &Path) -> Self {
        Self { device: device.into(), answers: device.join(build_id()), fusions: Fusions::allowed().ok() }
    }

    fn file(&self, question: &Question) -> PathBuf {
        let key = match question {
            Question::Speed(_) | Question::Tiles(_) => format!("{question:?}"),
            // A model runs other kernels when a fusion is off.
            Question::Check(..) | Question::Examine(..) => format!("{question:?} {:?}", self.fusions),
        };
        self.answers.join(name(&key)).with_extension("json")
    }

    fn known(&self, question: &Question) -> Option<Answer> {
        let own = |question: &Question| read(&self.file(question));
        let Question::Check(selection, model, Job::Inference) = question else { return own(question) };
        // Training's check includes inference, and kernels that failed it are not trusted with less.
        let of_training = |optimizer| own(&Question::Check(selection.clone(), model.clone(), Job::Training(optimizer)));
        let answers = Optimizer::ALL.into_iter().filter_map(of_training).chain(own(question));
        answers.max_by_key(|answer| matches!(answer, Answer::Failed(_)))
    }

    /// The remembered answer, else that of `work_out`.
    ///
    /// A process that works it out itself and dies leaves a marker, which counts as a crash. One with a child to do the
    /// work sees the crash, and leaves none.
    pub fn answer(&self, question: &Question, work_out: impl FnOnce() -> Result<Answer>) -> Result<Answer> {
        self.answer_in(super::prober::has_child(), question, work_out)
    }

    fn answer_in(&self, child: bool, question: &Question, work_out: impl FnOnce() -> Result<Answer>) -> Result<Answer> {
        if let Some(answer) = self.known(question) {
            return Ok(answer);
        }
        // Processes take turns, since they would spoil each other's timings.
        let turn = fs::create_dir_all(&self.answers).and_then(|()| File::create(self.device.join("lock")));
        let _turn = turn.inspect(|turn| drop(turn.lock()));
        if let Some(answer) = self.known(question) {
            return Ok(answer);
        }
        match question {
            Question::Speed(path) => tracing::info!("Timing {path}, once per device and driver"),
            Question::Check(it, ..) => {
                tracing::info!("Checking this model's kernels against the CPU, once: {}", it.path)
            }
            Question::Tiles(_) | Question::Examine(..) => {}
        }
        let (file, marker) = (self.file(question), self.file(question).with_extension("trying"));
        let answer = if marker.exists() {
            Ok(Answer::Failed("a program crashed or was killed while it tried them".into()))
        } else {
            if !child {
                let _ = fs::write(&marker, "");
            }
            work_out()
        };
        let _ = fs::remove_file(marker);
        answer.inspect(|answer| {
            tracing::debug!("answered: {answer:?}");
            if let Err(error) = atomic::replace(&file, |out| Ok(serde_json::to_writer(out, answer)?)) {
                tracing::debug!("the verdict is not kept: {error}");
            }
        })
    }

    /// Whether this build has opened the device and run a model right on it.
    pub fn has_a_pass(&self) -> bool {
        let files = fs::read_dir(&self.answers).into_iter().flatten().flatten();
        files.filter_map(|file| read(&file.path())).any(|answer| matches!(answer, Answer::Passed(..)))
    }

    /// How often the device was lost in training.
    pub fn losses(&self) -> u32 {
        fs::read_to_string(self.device.join("losses")).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub fn count_loss(&self) {
        let count = self.losses().saturating_add(1).to_string();
        let _ = fs::create_dir_all(&self.device).and_then(|()| fs::write(self.device.join("losses"), count));
    }
}

fn read(file: &Path) -> Option<Answer> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::gpu::{self, Selection};

    fn check(job: Job) -> Question {
        let model = crate::families::load_spec("tiny".as_ref()).unwrap();
        Question::Check(Selection::by_rule(gpu::Path { mixed: true, matrix: true }), model, job)
    }

    fn passed() -> Result<Answer> {
        Ok(Answer::Passed("close".into(), None))
    }

    #[test]
    fn passes_and_failures_are_remembered_per_device_but_a_lack_of_memory_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let [one, other] = ["one", "other"].map(|device| Verdicts::at(&folder.path().join(device)));
        let (training, wrong) = (check(Job::Training(Optimizer::Adam)), Answer::Failed("wrong".into()));
        assert!(one.answer_in(true, &training, || Err(Error::new(ErrorKind::OutOfMemory, "full"))).is_err());
        assert_eq!(one.answer_in(true, &training, || Ok(wrong.clone())).unwrap(), wrong);
        assert_eq!(other.answer_in(true, &training, passed).unwrap(), passed().unwrap());
        for question in [training, check(Job::Inference)] {
            assert_eq!(one.answer_in(true, &question, passed).unwrap(), wrong);
            assert_eq!(other.answer_in(true, &question, || Ok(wrong.clone())).unwrap(), passed().unwrap());
        }
        assert_eq!([one.has_a_pass(), other.has_a_pass()], [false, true]);
        one.count_loss();
        assert_eq!([one.losses(), other.losses()], [1, 0]);
    }

    #[test]
    fn a_check_is_remembered_only_for_the_same_fusions_and_a_timing_for_all() {
        let folder = tempfile::tempdir().unwrap();
        let without = |list| Verdicts { fusions: Fusions::without(list).ok(), ..Verdicts::at(folder.path()) };
        let (training, speed) =
            (check(Job::Training(Optimizer::Sgd)), Question::Speed(gpu::Path { mixed: true, matrix: true }));
        without("stem").answer_in(true, &training, passed).unwrap();
        without("stem").answer_in(true, &speed, || Ok(Answer::Speed(1e9))).unwrap();
        for question in [training, check(Job::Inference)] {
            let known = ["stem", "", "chains", "all"].map(|list| without(list).known(&question).is_some());
            assert_eq!(known, [true, false, false, false]);
        }
        assert_eq!(without("").known(&speed), Some(Answer::Speed(1e9)));
    }

    #[test]
    fn a_process_that_dies_in_its_own_check_leaves_a_failure_but_a_parent_does_not() {
        for (child, fails) in [(false, true), (true, false)] {
            let folder = tempfile::tempdir().unwrap();
            let (verdicts, question) = (Verdicts::at(folder.path()), check(Job::Inference));
            assert!(std::panic::catch_unwind(|| verdicts.answer_in(child, &question, || panic!("dies"))).is_err());
            assert_eq!(matches!(verdicts.answer_in(child, &question, passed).unwrap(), Answer::Failed(_)), fails);
        }
    }
}
