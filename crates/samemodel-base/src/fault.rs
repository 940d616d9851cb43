//! Why a model could not be read or judged.

use std::fmt::Display;

pub use crate::code::Code;

pub type Result<T> = std::result::Result<T, Fault>;

/// Which verdict a fault leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// The model is damaged or contradicts itself: `broken`.
    Model,
    /// The call, the machine or a limit got in the way: `error`.
    Circumstance,
}

/// A failure whose message names the file, the cause and the next step.
#[derive(Clone, Debug)]
pub struct Fault {
    pub blame: Blame,
    pub code: Code,
    pub message: String,
}

impl Fault {
    pub fn broken(code: Code, message: impl Into<String>) -> Self {
        Self { blame: Blame::Model, code, message: message.into() }
    }

    pub fn error(code: Code, message: impl Into<String>) -> Self {
        Self { blame: Blame::Circumstance, code, message: message.into() }
    }

    pub fn truncated(file: &str, detail: impl Display) -> Self {
        Self::broken(Code::Truncated, format!("{file} is truncated: {detail}. Download, copy or save it again."))
    }

    pub fn damaged(file: &str, detail: impl Display) -> Self {
        Self::broken(Code::Damaged, format!("{file} is damaged: {detail}. Download, copy or save it again."))
    }

    pub fn unsupported(file: &str, detail: impl Display) -> Self {
        Self::error(Code::Unsupported, format!("{file}: {detail}"))
    }

    pub fn io(file: &str, error: &std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => {
                Self::error(Code::NotFound, format!("{file} does not exist. Check the path."))
            }
            _ => Self::error(Code::Io, format!("{file}: {error}. Check the path and its permissions.")),
        }
    }
}
