//! What a run's record tells people about the run.

use podwright_spec::Variable;

use crate::framework::{STORAGE_MOUNT, upstream};
use crate::record::Run;

impl Run {
    /// The rank's command, or `None` where it is the image's own. `output` is the run's output folder. An expression
    /// whose value changes with each attempt is left as it was written.
    pub fn command(&self, rank: usize, output: Option<&str>) -> Option<Vec<String>> {
        let gang = self.gang();
        let in_image = format!("{STORAGE_MOUNT}/{}", self.output);
        let output = output.map(|folder| if gang.shape(rank).payload.image().is_some() { &in_image } else { folder });
        let storage = output.and_then(|folder| folder.strip_suffix(&self.output)).unwrap_or_default();
        let value = |variable: &Variable| match variable {
            Variable::Rank => rank.to_string(),
            Variable::Index => gang.ranks[rank].index.to_string(),
            Variable::Role => gang.ranks[rank].role.clone(),
            Variable::Size => gang.ranks.len().to_string(),
            Variable::Leader => "${{ leader }}".to_owned(),
            Variable::Port => "${{ port }}".to_owned(),
            Variable::Output => output.unwrap_or_default().to_owned(),
            Variable::JobOutput(job) => format!("{storage}{}", upstream::output(self, job).unwrap_or_default()),
            Variable::JobCells(job) => format!("${{{{ jobs.{job}.cells }}}}"),
            Variable::JobValue { job, name } => upstream::value(self, job, name).unwrap_or_default().to_owned(),
        };
        let words = gang.shape(rank).settings.command.as_ref()?;
        Some(words.iter().map(|word| word.fill(value)).collect())
    }
}
