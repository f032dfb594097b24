//! A layer's positional arguments, read as the PyTorch trainers read them: `None` and `False` may arrive as text.

use std::ops::RangeInclusive;

use serde_yaml::Value;

use crate::net::activation::Activation;
use crate::net::builder::Problem;

/// The arguments not yet taken.
pub struct Arguments<'a>(std::slice::Iter<'a, Value>);

impl<'a> Arguments<'a> {
    pub fn new(values: &'a [Value]) -> Self {
        Self(values.iter())
    }

    /// The next argument, unless it is missing or `None`.
    pub fn take(&mut self) -> Option<&'a Value> {
        self.0.next().filter(|value| !value.is_null() && value.as_str() != Some("None"))
    }

    pub fn count(&mut self, what: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Problem> {
        self.take().map(|value| count(value, what, range)).transpose()
    }

    /// A kernel size, stride or padding: one number, or the same number for both axes.
    pub fn square(&mut self, what: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Problem> {
        let read = |value: &Value| match value.as_sequence().map(Vec::as_slice) {
            Some([height, width]) if height == width => count(height, what, range),
            _ => count(value, what, range),
        };
        self.take().map(read).transpose()
    }

    /// Passes over an argument of which only the default, 1, is supported.
    pub fn one(&mut self, what: &str) -> Result<(), Problem> {
        match self.take() {
            Some(value) if value.as_u64() != Some(1) => Err(format!("{what} {} is not supported; use 1", show(value))),
            _ => Ok(()),
        }
    }

    /// The dilation, which older descriptions do not have, and the activation. None stands for the model's usual one.
    pub fn dilation_and_activation(&mut self) -> Result<Option<Activation>, Problem> {
        if self.0.as_slice().first().is_some_and(Value::is_number) || self.0.len() > 1 {
            self.one("a dilation of")?;
        }
        match self.0.as_slice().first().and_then(Value::as_str).filter(|text| text.contains('(')) {
            Some(text) => self.take().map(|_| Activation::try_from(text.to_owned())).transpose(),
            None => Ok((!self.switch("the activation", true)?).then_some(Activation::Identity)),
        }
    }

    pub fn switch(&mut self, what: &str, default: bool) -> Result<bool, Problem> {
        let Some(value) = self.take() else { return Ok(default) };
        match show(value).to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(format!("{what} is {}; use True or False", show(value))),
        }
    }

    /// The share of a block's channels that it uses inside.
    pub fn expansion(&mut self) -> Result<f64, Problem> {
        let Some(value) = self.take() else { return Ok(0.5) };
        let share = value.as_f64().filter(|share| *share > 0.0 && *share <= 16.0);
        share.ok_or_else(|| format!("the expansion is {}; use a number above 0 and up to 16", show(value)))
    }

    pub fn finish(mut self) -> Result<(), Problem> {
        self.0.next().map_or(Ok(()), |extra| Err(format!("the argument {} is one too many; remove it", show(extra))))
    }
}

pub fn count(value: &Value, what: &str, range: RangeInclusive<usize>) -> Result<usize, Problem> {
    let number = value.as_u64().and_then(|number| usize::try_from(number).ok());
    number.filter(|number| range.contains(number)).ok_or_else(|| {
        format!("{what} is {}; use a whole number from {} to {}", show(value), range.start(), range.end())
    })
}

/// A value on one short line.
pub fn show(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| serde_json::to_string(value).unwrap_or_default(), str::to_owned);
    text.chars().take(60).collect()
}
