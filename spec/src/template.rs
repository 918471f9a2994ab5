//! Text with `${{ }}` expressions. What an expression yields is never read as an expression again.

use crate::suggestions::suggest;
use crate::values::{Fault, is_value_name};

/// A value known only at launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Variable {
    Rank,
    Index,
    Role,
    Size,
    Leader,
    Port,
    Output,
    JobOutput(String),
    /// The path of a file that lists the needed cells of a job.
    JobCells(String),
    JobValue {
        job: String,
        name: String,
    },
}

impl Variable {
    /// The declared name of the job that it reads.
    pub fn job(&self) -> Option<&str> {
        match self {
            Self::JobOutput(job) | Self::JobCells(job) | Self::JobValue { job, .. } => Some(job),
            _ => None,
        }
    }
}

/// An expression that is filled in as the file is read.
pub(crate) enum Constant<'a> {
    Param(&'a str),
    Matrix(&'a str),
}

const VARIABLES: [(&str, Variable); 7] = [
    ("rank", Variable::Rank),
    ("index", Variable::Index),
    ("role", Variable::Role),
    ("size", Variable::Size),
    ("leader", Variable::Leader),
    ("port", Variable::Port),
    ("output", Variable::Output),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TemplatePart {
    Text(String),
    Variable { of: Variable },
}

/// Text whose params are filled in, and whose other expressions wait for the launch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Template(Vec<TemplatePart>);

impl Template {
    pub(crate) fn parse<'p>(
        text: &str,
        mut constant: impl FnMut(Constant) -> Result<&'p str, Fault>,
    ) -> Result<Self, Fault> {
        let mut template = Self::default();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${{") {
            if let Some(before) = before.strip_suffix('$') {
                template.push_text(before);
                template.push_text("${{");
                rest = after;
                continue;
            }
            template.push_text(before);
            let Some((name, after)) = after.split_once("}}") else {
                return Err(Fault::new(
                    "`${{` is never closed",
                    "close it with `}}`, or write `$${{` for the text itself",
                ));
            };
            match name.trim().split_once('.') {
                Some(("params", name)) => template.push_text(constant(Constant::Param(name))?),
                Some(("matrix", key)) => template.push_text(constant(Constant::Matrix(key))?),
                _ => template.0.push(TemplatePart::Variable { of: variable(name.trim())? }),
            }
            rest = after;
        }
        template.push_text(rest);
        Ok(template)
    }

    pub fn literal(text: &str) -> Self {
        let mut template = Self::default();
        template.push_text(text);
        template
    }

    pub fn from_parts(parts: Vec<TemplatePart>) -> Self {
        Self(parts)
    }

    pub fn parts(&self) -> &[TemplatePart] {
        &self.0
    }

    pub(crate) fn text_size(&self) -> usize {
        const PER_VARIABLE: usize = 12;
        self.fill(|_| String::new()).len() + PER_VARIABLE * self.variables().count()
    }

    fn push_text(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(TemplatePart::Text(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(TemplatePart::Text(text.to_owned())),
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.0.iter().filter_map(|part| if let TemplatePart::Variable { of } = part { Some(of) } else { None })
    }

    pub fn fill(&self, value: impl Fn(&Variable) -> String) -> String {
        let text = |part: &TemplatePart| match part {
            TemplatePart::Text(text) => text.clone(),
            TemplatePart::Variable { of } => value(of),
        };
        self.0.iter().map(text).collect()
    }
}

/// The first `matrix.…` or `jobs.…` that is written as another tool would take it: `{{ matrix.lr }}` or `${matrix.lr}`.
pub(crate) fn mistyped_expression(text: &str) -> Option<&str> {
    for (start, _) in text.match_indices("matrix.").chain(text.match_indices("jobs.")) {
        let before = text[..start].trim_end_matches(' ');
        if before.ends_with("${{") || !["{{", "${", "$("].iter().any(|opening| before.ends_with(opening)) {
            continue;
        }
        let name = text[start..].split(['}', ')', ' ', '\n']).next().unwrap_or_default();
        if name.starts_with("matrix.") || variable(name).is_ok() {
            return Some(name);
        }
    }
    None
}

fn variable(name: &str) -> Result<Variable, Fault> {
    if let Some((job, value)) = name.strip_prefix("jobs.").and_then(|rest| rest.split_once(".values."))
        && is_value_name(value)
    {
        return Ok(Variable::JobValue { job: job.to_owned(), name: value.to_owned() });
    }
    if let Some(job) = name.strip_prefix("jobs.").and_then(|rest| rest.strip_suffix(".output")) {
        return Ok(Variable::JobOutput(job.to_owned()));
    }
    if let Some(job) = name.strip_prefix("jobs.").and_then(|rest| rest.strip_suffix(".cells")) {
        return Ok(Variable::JobCells(job.to_owned()));
    }
    VARIABLES.into_iter().find(|(known, _)| *known == name).map(|(_, variable)| variable).ok_or_else(|| {
        let patterns = ["params.NAME", "matrix.KEY", "jobs.NAME.output", "jobs.NAME.cells", "jobs.NAME.values.KEY"];
        let names = VARIABLES.iter().map(|(name, _)| *name).chain(patterns);
        Fault::new(format!("`{name}` is not an expression"), suggest(name, names))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::values::tests::seeded;

    fn fill(text: &str, param: &str) -> Result<String, Fault> {
        Ok(Template::parse(text, |_| Ok(param))?.fill(|variable| format!("<{variable:?}>")))
    }

    #[test]
    fn only_expressions_are_replaced() {
        let filled = fill("$HOME $(date) $$ ${{rank}} $${{ rank }} ${{ jobs.a.output }}", "").unwrap();
        assert_eq!(filled, "$HOME $(date) $$ <Rank> ${{ rank }} <JobOutput(\"a\")>");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn escaped_text_comes_back_as_typed(text in "[${} a]{0,24}") {
            prop_assert_eq!(fill(&text.replace("${{", "$${{"), "").unwrap(), text);
        }

        #[test]
        fn a_param_is_never_expanded_again(value in "(\\$|\\{\\{|\\}\\}| |rank){0,10}") {
            prop_assert_eq!(fill("${{ params.x }}${{ rank }}", &value).unwrap(), format!("{value}<Rank>"));
        }
    }
}
