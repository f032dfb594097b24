//! The model families.

mod spec;

pub use spec::{Anchors, Inputs, Row, Spec};
