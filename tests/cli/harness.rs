//! A scratch folder to run the binary in.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::support::largest;

/// The columns of `results.csv` that hold the training and validation losses.
pub const LOSS_COLUMNS: [usize; 6] = [1, 2, 3, 8, 9, 10];

/// A working folder with its own cache and configuration, removed on drop.
pub struct Scratch(tempfile::TempDir);

/// A finished run of the binary.
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// The arguments of a short run on the CPU over [`Scratch::with_dataset`]. Those in `more` win.
pub fn train<'a>(more: &[&'a str]) -> Vec<&'a str> {
    let usual = "--data set/data.yaml --cfg tiny.yaml --imgsz 64 --batch-size 2 --epochs 2 --device cpu --noautoanchor";
    usual.split(' ').chain(["--weights", ""]).chain(more.iter().copied()).collect()
}

/// The program under test: the one just built, or the one that `YOLOTRAIN_TEST_PROGRAM` names, such as an installed one.
pub fn program() -> String {
    std::env::var("YOLOTRAIN_TEST_PROGRAM").unwrap_or_else(|_| env!("CARGO_BIN_EXE_yolotrain").into())
}

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With `set/data.yaml`: six small images of two classes, and a third class without labels.
    pub fn with_dataset() -> Self {
        let scratch = Self::new();
        scratch.write("set/data.yaml", "train: images\nval: images\nnames: ['<b>cat</b>', 'собака', unused]\n");
        std::fs::create_dir(scratch.path("set/images")).unwrap();
        for index in 0..6_u8 {
            let inside = |at| (16..48).contains(&at);
            let pixel = |x, y| image::Rgb([if inside(x) && inside(y) { 255 } else { 0 }, 40 * index, 0]);
            image::RgbImage::from_fn(64, 64, pixel).save(scratch.path(&format!("set/images/{index}.png"))).unwrap();
            scratch.write(&format!("set/labels/{index}.txt"), format!("{} 0.5 0.5 0.5 0.5\n", index % 2));
        }
        scratch
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    /// Writes a file, making its folders.
    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, relative: &str) -> String {
        std::fs::read_to_string(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    /// The rows of a CSV file of numbers, or none if it is missing.
    pub fn table(&self, relative: &str) -> Vec<Vec<f64>> {
        let text = std::fs::read_to_string(self.path(relative)).unwrap_or_default();
        text.lines().skip(1).map(|line| line.split(',').map(|cell| cell.trim().parse().unwrap()).collect()).collect()
    }

    /// The largest relative difference between the losses of two runs in `runs/train`, which both have `epochs`.
    /// It is NaN if any loss is.
    #[track_caller]
    pub fn loss_difference(&self, one: &str, other: &str, epochs: usize) -> f64 {
        let [one, other] = [one, other].map(|run| self.table(&format!("runs/train/{run}/results.csv")));
        assert_eq!((one.len(), other.len()), (epochs, epochs));
        // Equal losses may both be zero.
        let difference = |a: f64, b: f64| if a - b == 0.0 { 0.0 } else { (a / b - 1.0).abs() };
        largest(one.iter().zip(&other).flat_map(|(a, b)| LOSS_COLUMNS.map(|at| difference(a[at], b[at]))))
    }

    /// The binary, set to run here and never to reach the network.
    pub fn command(&self, args: &[&str]) -> Command {
        self.command_under(&[], args)
    }

    /// The same, started by a `launcher` with its arguments.
    pub fn command_under(&self, launcher: &[&str], args: &[&str]) -> Command {
        let program = program();
        let words = [launcher, &[&program], args].concat();
        let mut command = Command::new(words[0]);
        self.confine(command.args(&words[1..]));
        command
    }

    /// Sets any command to run here, with this folder's cache and configuration, and offline.
    pub fn confine<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(self.0.path()).stdin(Stdio::null()).env_remove("YOLOTRAIN_DATASETS_DIR");
        command.env("YOLOTRAIN_CACHE_DIR", self.path("cache")).env("YOLOTRAIN_CONFIG_DIR", self.path("config"));
        command.env("YOLOTRAIN_OFFLINE", "1")
    }

    pub fn run(&self, args: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    /// Runs the first line of `text` that begins with `start`, with `more` flags. Its words are plain or quoted whole.
    #[track_caller]
    pub fn run_printed(&self, text: &str, start: &str, more: &str) -> Outcome {
        let line = text.lines().map(str::trim).find(|line| line.starts_with(start));
        let line = format!("{} {more}", line.unwrap_or_else(|| panic!("no {start:?} in:\n{text}")));
        let parts = line.split(['\'', '"']).enumerate();
        let words =
            parts.flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        self.run(&words.skip(1).collect::<Vec<_>>())
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts the exit code, and that the message has each of `parts`.
    #[track_caller]
    pub fn failed(self, code: i32, parts: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in:\n{}", self.stderr);
        }
        self
    }
}

#[test]
fn a_loss_that_is_not_a_number_equals_no_other() {
    let scratch = Scratch::new();
    for (run, loss) in [("one", "1"), ("two", "2"), ("broken", "nan")] {
        scratch.write(&format!("runs/train/{run}/results.csv"), format!("header\n0,1,{loss},0,0,0,0,0,1,1,1\n"));
    }
    assert_eq!(scratch.loss_difference("two", "one", 1), 1.0);
    assert!(scratch.loss_difference("broken", "one", 1).is_nan());
}
