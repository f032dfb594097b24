//! Predict.
