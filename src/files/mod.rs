//! Reading and writing files: text as people save it, atomic writes, and our own folders.

pub mod atomic;
pub mod folders;
pub mod run_folder;
pub mod text;
