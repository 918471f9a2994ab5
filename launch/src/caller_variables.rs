//! The variables that a role's `passEnv` takes from the caller. Only their names are part of a plan.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::Error;
use crate::plan::JobPlan;

/// The values may be credentials, so this type can be neither printed nor serialised.
#[derive(Clone, Default)]
pub struct CallerVariables(Arc<BTreeMap<String, String>>);

impl CallerVariables {
    pub fn new(environment: &BTreeMap<String, String>) -> Self {
        Self(Arc::new(environment.clone()))
    }

    /// For a supervisor: its own variables whose names have this prefix, without it.
    pub(crate) fn of_this_process(prefix: &str) -> Self {
        let mut variables = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            if let (Some(name), Some(value)) = (name.to_str().and_then(|it| it.strip_prefix(prefix)), value.to_str()) {
                variables.insert(name.to_owned(), value.to_owned());
            }
        }
        Self(Arc::new(variables))
    }

    /// A CI system gives the empty text for a secret that it lacks, so that counts as unset.
    pub fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !value.is_empty())
    }

    /// Those that the job's roles name. Each must be set.
    pub fn passed_to(&self, plan: &JobPlan) -> Result<Self, Error> {
        let names = plan.gang.passed_names();
        let unset: Vec<&str> = names.iter().copied().filter(|name| !self.has(name)).collect();
        if !unset.is_empty() {
            let verb = if unset.len() == 1 { "is" } else { "are" };
            return Err(Error::misuse(
                format!("job {}: `passEnv` names {}, which {verb} unset or empty here", plan.job, unset.join(", ")),
                "export it before this command, or take it out of `passEnv`",
            ));
        }
        let mut passed = BTreeMap::clone(&self.0);
        passed.retain(|name, _| names.contains(name.as_str()));
        Ok(Self(Arc::new(passed)))
    }

    /// Names and values, for the one place that hands them to ranks.
    pub fn expose(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}
