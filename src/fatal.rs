//! What ends a command: faults in the workflow file, or failures.

use std::fmt;

use podwright_engine::Failure;
use podwright_spec::Problems;

pub(crate) enum Fatal {
    Problems(Problems),
    Failures(Vec<Failure>),
}

impl From<Problems> for Fatal {
    fn from(problems: Problems) -> Self {
        Self::Problems(problems)
    }
}

impl From<Failure> for Fatal {
    fn from(failure: Failure) -> Self {
        Self::Failures(vec![failure])
    }
}

impl fmt::Display for Fatal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Problems(problems) => problems.fmt(out),
            Self::Failures(failures) => failures.iter().map(Failure::to_string).collect::<Vec<_>>().join("\n").fmt(out),
        }
    }
}
