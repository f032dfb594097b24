//! What a validation finds.
