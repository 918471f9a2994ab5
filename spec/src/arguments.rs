//! The words after `--`, which are appended to a job's command. They stay text: no shell or expression reads them.

use crate::cell::names_job;
use crate::model::{Framework, Job, Settings, Shape, Workflow};
use crate::problem::{Problem, Problems};
use crate::script::{Place, place_for_words};
use crate::template::{Template, TemplatePart};

const SHELLS: [&str; 5] = ["sh", "dash", "ash", "bash", "zsh"];
/// Stands for an expression while a script is read.
const PLACEHOLDER: &str = "_";

/// Why words cannot be appended.
pub struct NoPlace {
    pub message: &'static str,
    pub hint: &'static str,
}

impl Workflow {
    /// Appends the words to the commands of the `named` jobs, and not of those that they need. If every word names a
    /// job, they are added to `named` instead.
    pub fn append_arguments(&mut self, named: &mut Vec<String>, words: &[String]) -> Result<(), Problems> {
        if words.iter().all(|word| self.jobs.iter().any(|job| names_job(word, &job.name))) {
            named.extend_from_slice(words);
            return Ok(());
        }
        if named.is_empty() && !self.jobs.iter().all(|job| job.declared_name() == self.jobs[0].declared_name()) {
            let message = "the words after `--` are not all names of jobs, and no job is named to take them";
            return Err(self.source.problems(vec![Problem::general(message, "write JOB -- ARG...")]));
        }
        for job in &mut self.jobs {
            if named.is_empty() || named.iter().any(|name| names_job(name, &job.name)) {
                job.append_arguments(words).map_err(|problem| self.source.problems(vec![problem]))?;
            }
        }
        Ok(())
    }
}

impl Job {
    /// Helpers run other programs, and of an MPI job's ranks only the first runs a command.
    fn append_arguments(&mut self, words: &[String]) -> Result<(), Problem> {
        let count = if self.policy.framework == Framework::Mpi { 1 } else { self.ranks.len() };
        let mut is_done = vec![false; self.shapes.len()];
        for rank in self.ranks.iter().take(count).filter(|rank| !rank.helper) {
            if is_done[rank.shape] {
                continue;
            }
            is_done[rank.shape] = true;
            let shape = &mut self.shapes[rank.shape];
            match &mut shape.settings.command {
                Some(command) => append(command, words).map_err(|it| Problem::at(shape.span, it.message, it.hint))?,
                None => shape.image_arguments = words.to_vec(),
            }
        }
        Ok(())
    }
}

impl Shape {
    /// The settings, once the image's entrypoint and arguments are known.
    pub fn settings_on(&self, image_command: &[String]) -> Result<Settings, NoPlace> {
        let mut settings = self.settings.clone();
        if self.image_arguments.is_empty() {
            return Ok(settings);
        }
        if image_command.is_empty() {
            let message = "neither the role nor its image has a command for the words after `--`";
            return Err(NoPlace { message, hint: "give the role a `command`" });
        }
        let mut command = image_command.iter().map(|word| Template::literal(word)).collect();
        append(&mut command, &self.image_arguments)?;
        settings.command = Some(command);
        settings.keeps_entrypoint = false;
        Ok(settings)
    }
}

fn append(command: &mut Vec<Template>, words: &[String]) -> Result<(), NoPlace> {
    let texts: Vec<String> = command.iter().map(|word| word.fill(|_| PLACEHOLDER.to_owned())).collect();
    if let [shell, .., option, script] = &texts[..]
        && SHELLS.contains(&shell.rsplit('/').next().unwrap_or_default())
        && option.starts_with('-')
        && !option.starts_with("--")
        && option.contains('c')
        && texts[1].starts_with('-')
    {
        match place_for_words(script) {
            // The first word after a script is its `$0`.
            Place::Parameters => command.push(Template::literal(shell)),
            Place::At(offset) => {
                let quoted: String = words.iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''"))).collect();
                command[texts.len() - 1] = insert(&command[texts.len() - 1], offset, &quoted);
                return Ok(());
            }
            Place::Unclear => {
                return Err(NoPlace {
                    message: "the command does not end with a plain program, so the words after `--` have no clear place",
                    hint: "write \"$@\" where they go in the role's `command`",
                });
            }
        }
    }
    command.extend(words.iter().map(|word| Template::literal(word)));
    Ok(())
}

/// `offset` counts each expression as its placeholder, and is above 0.
fn insert(script: &Template, offset: usize, text: &str) -> Template {
    let mut parts = Vec::new();
    let mut start = 0;
    for part in script.parts() {
        let length = if let TemplatePart::Text(own) = part { own.len() } else { PLACEHOLDER.len() };
        parts.push(part.clone());
        if start < offset && offset <= start + length {
            match parts.last_mut() {
                Some(TemplatePart::Text(own)) => own.insert_str(offset - start, text),
                _ => parts.push(TemplatePart::Text(text.to_owned())),
            }
        }
        start += length;
    }
    Template::from_parts(parts)
}
