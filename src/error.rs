//! The one error type: a message that says where, what and what next, and a kind that sets the exit code.

use std::path::Path;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A flag, file or dataset has to be mended. Exit code 2.
    Input,
    /// Something failed along the way, such as a write. Exit code 1.
    Failed,
    /// The GPU has no room for this batch, or a tensor is over the API's size limit. Exit code 1.
    OutOfMemory,
    /// The GPU was reset or removed. Exit code 1.
    DeviceLost,
    /// The user stopped the program. Exit code 130.
    Interrupted,
}

/// An error meant to be shown to the user as it is.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// An input file could not be read.
    pub(crate) fn reading(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::input(format!("{}: cannot read it: {cause}; check the path and its permissions", path.display()))
    }

    /// An output file could not be written.
    pub(crate) fn writing(path: &Path, cause: impl std::fmt::Display) -> Self {
        let cure = "check that the disk has room and that the folder is writable";
        Self::failed(format!("{}: cannot write it: {cause}; {cure}", path.display()))
    }

    /// What went wrong, broadly.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Input => 2,
            ErrorKind::Interrupted => 130,
            ErrorKind::Failed | ErrorKind::OutOfMemory | ErrorKind::DeviceLost => 1,
        }
    }
}
