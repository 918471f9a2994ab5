//! Orders jobs by what they need, and checks that each reads only the outputs of jobs before it.

use std::collections::{BTreeMap, HashMap};

use super::reader::Reader;
use crate::model::Job;
use crate::problem::Span;
use crate::template::Variable;

/// The most jobs that the message about a cycle names.
const MOST_NAMED: usize = 20;

/// A job, and the place of its name.
pub(super) struct DeclaredJob {
    pub job: Job,
    pub span: Span,
}

/// The jobs, each after those that it needs. Jobs that cannot be ordered are reported and left out.
pub(super) fn by_needs(reader: &mut Reader, jobs: Vec<DeclaredJob>) -> Vec<Job> {
    let graph = JobGraph::new(&jobs);
    let rounds = graph.rounds();
    let mut order: Vec<usize> = (0..jobs.len()).filter(|&job| rounds[job].is_some()).collect();
    order.sort_by_key(|&job| rounds[job]);
    // A job whose matrix has a fault has no cells, and so would seem not to be needed.
    if graph.has_every_need() {
        graph.check_outputs(reader, &order);
    }
    graph.report_cycle(reader, &rounds);

    let mut jobs: Vec<Option<Job>> = jobs.into_iter().map(|declared| Some(declared.job)).collect();
    order.into_iter().filter_map(|job| jobs[job].take()).collect()
}

fn what_is_read(variable: &Variable) -> &'static str {
    match variable {
        Variable::JobCells(_) => "cells",
        Variable::JobValue { .. } => "values",
        _ => "output",
    }
}

/// Jobs are known by their positions in the file.
struct JobGraph<'a> {
    jobs: &'a [DeclaredJob],
    /// Of each job, or of each of its cells.
    by_declared_name: HashMap<&'a str, Vec<usize>>,
    needs: Vec<Vec<usize>>,
}

/// A `${{ jobs.NAME.… }}` in one of a job's roles.
struct OutputUse<'a> {
    job: usize,
    span: Span,
    variable: &'a Variable,
}

/// How many cells of one swept job a job needs, directly or through others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NeededCells {
    None,
    One(usize),
    Several,
}

impl NeededCells {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

impl<'a> JobGraph<'a> {
    fn new(jobs: &'a [DeclaredJob]) -> Self {
        let positions: HashMap<&str, usize> = jobs.iter().map(|declared| declared.job.name.as_str()).zip(0..).collect();
        let mut needs = Vec::new();
        let mut by_declared_name: HashMap<&str, Vec<usize>> = HashMap::new();
        for (position, DeclaredJob { job, .. }) in jobs.iter().enumerate() {
            by_declared_name.entry(job.declared_name()).or_default().push(position);
            needs.push(job.needs.iter().filter_map(|name| positions.get(name.as_str()).copied()).collect());
        }
        Self { jobs, by_declared_name, needs }
    }

    fn has_every_need(&self) -> bool {
        self.jobs.iter().zip(&self.needs).all(|(declared, found)| declared.job.needs.len() == found.len())
    }

    /// Go through the file again and again, and take each job whose needs are taken: this is the round in which each
    /// job would be taken. `None` for a job that is in a cycle, or needs one that is.
    fn rounds(&self) -> Vec<Option<usize>> {
        let mut needed_by = vec![Vec::new(); self.jobs.len()];
        for (job, needs) in self.needs.iter().enumerate() {
            for &need in needs {
                needed_by[need].push(job);
            }
        }
        let mut unmet: Vec<usize> = self.needs.iter().map(Vec::len).collect();
        let mut ready: Vec<usize> = (0..self.jobs.len()).filter(|&job| unmet[job] == 0).collect();
        let mut earliest = vec![0; self.jobs.len()];
        let mut rounds = vec![None; self.jobs.len()];
        while let Some(job) = ready.pop() {
            let round = earliest[job];
            rounds[job] = Some(round);
            for &next in &needed_by[job] {
                earliest[next] = earliest[next].max(if next > job { round } else { round + 1 });
                unmet[next] -= 1;
                if unmet[next] == 0 {
                    ready.push(next);
                }
            }
        }
        rounds
    }

    /// A job may read the output of any job that it needs, directly or through others.
    fn check_outputs(&self, reader: &mut Reader, order: &[usize]) {
        let uses: Vec<(&str, Vec<OutputUse>)> = self.output_uses(order).into_iter().collect();
        // A search for each use would be quadratic in a long chain. One pass answers for 128 outputs, a bit for each.
        for batch in uses.chunks(u128::BITS as usize) {
            let mut own_bit = vec![0_u128; self.jobs.len()];
            for (bit, (name, _)) in batch.iter().enumerate() {
                for &job in self.by_declared_name.get(name).into_iter().flatten() {
                    own_bit[job] = 1 << bit;
                }
            }
            let mut readable = vec![0_u128; self.jobs.len()];
            for &job in order {
                for &need in &self.needs[job] {
                    readable[job] |= readable[need] | own_bit[need];
                }
            }
            for (bit, (name, uses)) in batch.iter().enumerate() {
                for OutputUse { job, span, variable } in uses {
                    if readable[*job] & (1 << bit) == 0 {
                        let user = self.jobs[*job].job.declared_name();
                        let what = what_is_read(variable);
                        let message = format!("job {user:?} reads the {what} of {name:?}, which it does not need");
                        reader.fault(*span, message, format!("add `needs: [{name}]` to the job"));
                    }
                }
                self.check_one_cell_is_meant(reader, order, name, uses);
            }
        }
    }

    fn check_one_cell_is_meant(&self, reader: &mut Reader, order: &[usize], name: &str, uses: &[OutputUse]) {
        let Some(cells) = self.by_declared_name.get(name).filter(|cells| cells.len() > 1) else { return };
        let mut needed = vec![NeededCells::None; self.jobs.len()];
        for &cell in cells {
            needed[cell] = NeededCells::One(cell);
        }
        for &job in order {
            for &need in &self.needs[job] {
                needed[job] = needed[job].and(needed[need]);
            }
        }
        for OutputUse { job, span, variable } in uses {
            if needed[*job] == NeededCells::Several && !matches!(variable, Variable::JobCells(_)) {
                let user = self.jobs[*job].job.declared_name();
                let what = what_is_read(variable);
                let message =
                    format!("job {user:?} reads the {what} of {name:?}, and needs more than one of its cells");
                let hint = format!(
                    "`${{{{ jobs.{name}.cells }}}}` is a file that lists them; or give both jobs the same matrix"
                );
                reader.fault(*span, message, hint);
            }
        }
    }

    /// By the name of the job whose output is used.
    fn output_uses(&self, order: &[usize]) -> BTreeMap<&'a str, Vec<OutputUse<'a>>> {
        let mut uses: BTreeMap<&str, Vec<OutputUse>> = BTreeMap::new();
        for &job in order {
            for shape in &self.jobs[job].job.shapes {
                for variable in shape.settings.templates().flat_map(|template| template.variables()) {
                    if let Some(name) = variable.job() {
                        uses.entry(name).or_default().push(OutputUse { job, span: shape.span, variable });
                    }
                }
            }
        }
        uses
    }

    /// Each job without a round needs another such job, so following them must lead into a cycle.
    fn report_cycle(&self, reader: &mut Reader, rounds: &[Option<usize>]) {
        let mut path: Vec<&str> = Vec::new();
        let mut place_in_path = vec![None; self.jobs.len()];
        let mut next = rounds.iter().position(Option::is_none);
        while let Some(position) = next {
            let DeclaredJob { job, span } = &self.jobs[position];
            if let Some(start) = place_in_path[position] {
                let cycle: &[&str] = &path[start..];
                let mut names = cycle[..cycle.len().min(MOST_NAMED)].join(" -> ");
                if cycle.len() > MOST_NAMED {
                    names += &format!(" -> ({} more)", cycle.len() - MOST_NAMED);
                }
                let message = format!("jobs need each other: {names} -> {}", job.name);
                return reader.fault(*span, message, "remove one of these `needs`");
            }
            place_in_path[position] = Some(path.len());
            path.push(&job.name);
            next = self.needs[position].iter().copied().find(|&need| rounds[need].is_none());
        }
    }
}
