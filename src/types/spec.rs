//! A model description, as its YAML file gives it.
