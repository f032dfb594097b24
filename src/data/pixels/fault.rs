//! Why an image file cannot be used.

use std::fmt;

/// The cause, without the file's name.
#[derive(Debug, PartialEq)]
pub struct Fault {
    /// The file may be sound, but nothing here reads its kind.
    pub unsupported: bool,
    cause: String,
}

impl Fault {
    pub fn unsupported(what: impl fmt::Display) -> Self {
        Self { unsupported: true, cause: format!("unsupported kind of image: {what}") }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { unsupported: false, cause }
    }
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        error.to_string().into()
    }
}

impl From<image::ImageError> for Fault {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Unsupported(what) => Self::unsupported(what),
            other => other.to_string().into(),
        }
    }
}

impl From<oxiarc_tiff::TiffError> for Fault {
    fn from(error: oxiarc_tiff::TiffError) -> Self {
        use oxiarc_tiff::{TiffError, UnsupportedError};
        match error {
            TiffError::Unsupported(UnsupportedError::FeatureNotCompiled { feature }) => {
                Self::unsupported(format_args!("TIFF compressed with {feature}"))
            }
            TiffError::Unsupported(what) => Self::unsupported(format_args!("TIFF, {what}")),
            TiffError::Limits(limit) => format!("it is over a limit, so cut it into tiles: {limit}").into(),
            other => format!("it is cut off or damaged: {other}").into(),
        }
    }
}

impl From<oxiarc_jpeg::JpegError> for Fault {
    fn from(error: oxiarc_jpeg::JpegError) -> Self {
        match error {
            oxiarc_jpeg::JpegError::Unsupported(what) => Self::unsupported(format_args!("JPEG, {what}")),
            other => format!("it is cut off or damaged: {other}").into(),
        }
    }
}
