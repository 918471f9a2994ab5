//! Orders jobs by what they need, and checks that each reads only the outputs of jobs before it.

use std::collections::{BTreeSet, HashMap};

use super::reader::Reader;
use crate::model::Job;
use crate::problem::Span;
use crate::template::Variable;

pub(super) fn by_needs(reader: &mut Reader, mut waiting: Vec<(Job, Span)>) -> Vec<Job> {
    let mut ordered: Vec<Job> = Vec::new();
    let mut positions: HashMap<String, usize> = HashMap::new();
    loop {
        let before = ordered.len();
        for (job, span) in std::mem::take(&mut waiting) {
            if job.needs.iter().all(|need| positions.contains_key(need)) {
                check_outputs(reader, &job, |name| positions.get(name).map(|&position| &ordered[position]));
                positions.insert(job.name.clone(), ordered.len());
                ordered.push(job);
            } else {
                waiting.push((job, span));
            }
        }
        if ordered.len() == before {
            name_cycle(reader, &waiting);
            return ordered;
        }
    }
}

fn check_outputs<'a>(reader: &mut Reader, job: &'a Job, earlier: impl Fn(&str) -> Option<&'a Job>) {
    for shape in &job.shapes {
        for variable in shape.settings.templates().flat_map(|template| template.variables()) {
            let Variable::JobOutput(wanted) = variable else { continue };
            let mut needed = BTreeSet::new();
            let mut next: Vec<&String> = job.needs.iter().collect();
            while let Some(name) = next.pop().filter(|_| !needed.contains(wanted)) {
                if needed.insert(name) {
                    next.extend(earlier(name).into_iter().flat_map(|job| &job.needs));
                }
            }
            if !needed.contains(wanted) {
                let message = format!("job {:?} reads the output of {wanted:?}, which it does not need", job.name);
                reader.fault(shape.span, message, format!("add `needs: [{wanted}]` to the job"));
            }
        }
    }
}

/// Each job left waits for another that is left, so following them must come round.
fn name_cycle(reader: &mut Reader, left: &[(Job, Span)]) {
    let by_name: HashMap<&str, &(Job, Span)> = left.iter().map(|entry| (entry.0.name.as_str(), entry)).collect();
    let mut path: Vec<&str> = Vec::new();
    let mut next = left.first();
    while let Some((job, span)) = next {
        if let Some(start) = path.iter().position(|name| *name == job.name) {
            let message = format!("jobs need each other: {} -> {}", path[start..].join(" -> "), job.name);
            return reader.fault(*span, message, "remove one of these `needs`");
        }
        path.push(&job.name);
        next = job.needs.iter().find_map(|need| by_name.get(need.as_str()).copied());
    }
}
