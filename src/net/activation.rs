//! The activation functions, and their names in PyTorch.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Activation {
    Identity,
    Silu,
    Relu,
    /// Holds the bits of the slope below zero, so that it can be hashed.
    Leaky(u32),
    Hardswish,
}

impl Activation {
    pub const CLASSES: &str = "SiLU, ReLU, LeakyReLU and Hardswish";

    pub fn leaky(slope: f32) -> Self {
        Self::Leaky(slope.to_bits())
    }

    /// `slope` is LeakyReLU's, where one is given.
    pub fn of_class(class: &str, slope: Option<f32>) -> Option<Self> {
        match class {
            "Identity" => Some(Self::Identity),
            "SiLU" => Some(Self::Silu),
            "ReLU" => Some(Self::Relu),
            "LeakyReLU" => Some(slope.unwrap_or(0.01)).filter(|slope| (0.0..1.0).contains(slope)).map(Self::leaky),
            "Hardswish" => Some(Self::Hardswish),
            _ => None,
        }
    }
}

/// Reads what a model's YAML gives to Python's `eval`, such as `nn.LeakyReLU(0.1, inplace=True)`.
impl TryFrom<String> for Activation {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read = || {
            let (class, arguments) = text.trim().strip_suffix(')')?.split_once('(')?;
            let class = class.trim_start_matches("torch.").trim_start_matches("nn.");
            let first = arguments.split(',').map(str::trim).find(|it| !it.is_empty() && !it.starts_with("inplace"));
            let slope = match first.filter(|_| class == "LeakyReLU") {
                Some(slope) => Some(slope.trim_start_matches("negative_slope=").parse().ok()?),
                None => None,
            };
            Self::of_class(class, slope)
        };
        read().ok_or_else(|| {
            let shown: String = text.chars().take(60).collect();
            format!("the activation {shown} is not supported; use one of {}, as in nn.LeakyReLU(0.1)", Self::CLASSES)
        })
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Identity => f.write_str("nn.Identity()"),
            Self::Silu => f.write_str("nn.SiLU()"),
            Self::Relu => f.write_str("nn.ReLU()"),
            Self::Leaky(slope) => write!(f, "nn.LeakyReLU({})", f32::from_bits(slope)),
            Self::Hardswish => f.write_str("nn.Hardswish()"),
        }
    }
}

impl From<Activation> for String {
    fn from(activation: Activation) -> Self {
        activation.to_string()
    }
}

#[cfg(test)]
impl Activation {
    pub fn examples() -> [Self; 5] {
        [Self::Identity, Self::Silu, Self::Relu, Self::leaky(0.1), Self::Hardswish]
    }
}

#[test]
fn activations_are_read_as_python_spells_them() {
    let read = |text: &str| Activation::try_from(text.to_owned()).ok();
    assert!(Activation::examples().into_iter().all(|it| read(&it.to_string()) == Some(it)));
    assert_eq!(read("torch.nn.LeakyReLU(negative_slope=0.2, inplace=True)"), Some(Activation::leaky(0.2)));
    assert_eq!(read("nn.LeakyReLU(inplace=True)"), Some(Activation::leaky(0.01)));
    assert_eq!(["nn.ReLU6()", "nn.LeakyReLU(26/256)", "nn.ReLU"].map(read), [None; 3]);
}
