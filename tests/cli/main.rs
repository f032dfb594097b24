//! Runs of the binary, as a user makes them.

mod bench;
mod comparing;
mod datasets;
mod devices;
mod downloads;
mod engines;
mod export;
mod folders;
mod foreign_flags;
mod harness;
#[cfg(unix)]
mod interruptions;
mod labelling;
mod layers;
mod layouts;
mod library;
#[cfg(unix)]
mod lost_work;
mod mending;
mod models;
mod outputs;
mod promises;
mod provenance;
#[cfg(all(target_os = "linux", feature = "mpi"))]
mod ranks;
mod recipes;
mod remembering;
mod reports;
#[cfg(unix)]
mod running;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod trained;
mod training;
mod ultralytics_models;
mod workflow;
