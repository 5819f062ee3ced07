//! The result of one check.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Tracing works, but gives less or costs more.
    Limited,
    /// It could not be tried.
    Untested,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    /// For scripts. It does not change.
    pub check: &'static str,
    /// The process or GPU, where it is not about the whole machine.
    pub subject: Option<String>,
    pub status: Status,
    pub detail: String,
    pub fix: Option<String>,
}

impl Finding {
    fn new(check: &'static str, status: Status, detail: impl Display) -> Self {
        Self { check, subject: None, status, detail: detail.to_string(), fix: None }
    }

    pub fn ok(check: &'static str, detail: impl Display) -> Self {
        Self::new(check, Status::Ok, detail)
    }

    pub fn untested(check: &'static str, detail: impl Display) -> Self {
        Self::new(check, Status::Untested, detail)
    }

    pub fn limited(check: &'static str, detail: impl Display, fix: &str) -> Self {
        Self::new(check, Status::Limited, detail).with_fix(fix)
    }

    pub fn failed(check: &'static str, detail: impl Display, fix: &str) -> Self {
        Self::new(check, Status::Failed, detail).with_fix(fix)
    }

    /// For an error whose message gives the cause, a semicolon and the fix.
    pub fn refused(check: &'static str, error: impl Display) -> Self {
        let message = format!("{error:#}");
        match message.split_once("; ") {
            Some((cause, fix)) => Self::failed(check, cause, fix),
            None => Self::new(check, Status::Failed, message),
        }
    }

    pub fn with_fix(self, fix: &str) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn about(self, subject: impl Display) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}
