//! Flags of YOLOv5's `val.py`, `detect.py` and `export.py` that mean nothing here. Each is accepted, so that an old
//! command line still runs, and gets a line that says why it does nothing.

use std::marker::PhantomData;

use clap::{Arg, ArgAction, ArgMatches, Command};

/// A subcommand's flags: the name, whether it takes a value, and why it is ignored.
pub trait Table {
    const FLAGS: &[(&str, bool, &str)];
}

const DNN: (&str, bool, &str) =
    ("dnn", false, "it picks OpenCV to run ONNX files, and only .mpk and .pt files are run here");
const NAMES: (&str, bool, &str) = ("data", true, "the class names come from the weights");

pub struct Val;

impl Table for Val {
    const FLAGS: &[(&str, bool, &str)] = &[
        DNN,
        (
            "save-hybrid",
            false,
            "it mixes the labels into the detections, which makes mAP meaningless; --save-txt writes the detections alone",
        ),
    ];
}

pub struct Detect;

impl Table for Detect {
    const FLAGS: &[(&str, bool, &str)] = &[
        DNN,
        NAMES,
        ("visualize", false, "feature maps are not drawn; export to ONNX to look inside the network"),
        (
            "update",
            false,
            "weights are never changed in place; `yolotrain convert` copies them without the training state",
        ),
    ];
}

pub struct Export;

impl Table for Export {
    const FLAGS: &[(&str, bool, &str)] = &[
        NAMES,
        ("device", true, "an export runs nothing, so it needs no device"),
        ("simplify", false, "the graph is written with BatchNorm fused and its constants already folded"),
        ("inplace", false, "it changes how PyTorch decodes boxes, not what the file computes"),
        ("keras", false, "it is for TensorFlow's formats, which are not written"),
        ("optimize", false, "it is for TorchScript, which is not written"),
        ("int8", false, "it is for CoreML and TensorFlow's formats; quantise the ONNX file with your runtime's tools"),
        ("verbose", false, "it is for TensorRT's log, and no TensorRT engine is built"),
        ("workspace", true, "it is for TensorRT, and no TensorRT engine is built"),
        ("topk-per-class", true, "--max-det limits all classes together"),
    ];
}

/// Those of a table's flags that were given.
pub struct Ignored<T>(Vec<(&'static str, &'static str)>, PhantomData<T>);

impl<T> Ignored<T> {
    pub fn warn(&self) {
        self.0.iter().for_each(|(flag, why)| tracing::warn!("--{flag} is ignored: {why}"));
    }
}

impl<T: Table> clap::Args for Ignored<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::FLAGS.iter().map(|&(flag, takes_value, _)| {
            let arg = Arg::new(flag).long(flag).hide(true).action(ArgAction::Set).default_missing_value("");
            arg.num_args(0..=usize::from(takes_value))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> clap::FromArgMatches for Ignored<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = T::FLAGS.iter().filter(|(flag, ..)| matches.contains_id(flag));
        Ok(Self(given.map(|&(flag, _, why)| (flag, why)).collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
