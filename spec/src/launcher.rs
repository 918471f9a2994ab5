//! Tells from its words whether a command starts only one process. When in doubt, it may start more.

use crate::model::{Framework, Job};
use crate::problem::Problem;

/// Python modules and scripts that start others, or a word that tells a script how many to start.
const SIGNS_OF_MORE: [&str; 7] =
    ["torchrun", "torch.distributed.", "accelerate.commands", "deepspeed.launcher", "mpirun", "mpiexec", "nproc"];

/// Whether the command is no more than Python with a script.
pub(crate) fn starts_one_process(words: &[&str]) -> bool {
    match words {
        [shell, "-c", script, ..] if matches!(file_name(shell), "sh" | "bash") => {
            let script = script.replace("\\\n", " ");
            let is_one_command = !script.trim().contains([';', '&', '|', '\n']);
            is_one_command && starts_one_process(&script.split_whitespace().collect::<Vec<_>>())
        }
        ["uv" | "poetry", "run", rest @ ..] | ["exec" | "env", rest @ ..] => starts_one_process(rest),
        [assignment, rest @ ..] if assignment.contains('=') => starts_one_process(rest),
        [program, arguments @ ..] => {
            let arguments = arguments.join(" ").to_lowercase();
            let is_python = file_name(program).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python";
            is_python && !SIGNS_OF_MORE.iter().any(|sign| arguments.contains(sign))
        }
        [] => false,
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A warning if the job counts on processes that nothing starts. Its first collective would wait for them for ever.
pub(crate) fn check_processes_are_started(job: &Job) -> Option<Problem> {
    let is_mpi = job.policy.framework == Framework::Mpi;
    let members = || job.ranks.iter().filter(|rank| !rank.helper).map(|rank| &job.shapes[rank.shape]);
    // Of an MPI job's ranks only the first runs a command, and that starts the processes of all.
    for shape in members().take(if is_mpi { 1 } else { usize::MAX }) {
        let count: u64 = if is_mpi {
            members().map(|member| u64::from(member.settings.processes)).sum()
        } else {
            shape.settings.processes.into()
        };
        if count < 2 || shape.settings.keeps_entrypoint {
            continue;
        }
        let words: Vec<String> =
            shape.settings.command.iter().flatten().map(|word| word.fill(|_| "0".to_owned())).collect();
        if starts_one_process(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
            let hint = match job.policy.framework {
                Framework::Mpi => "begin the command with `mpirun`",
                Framework::Torch => "write `torchrun` in place of `python`, also for Lightning and Accelerate",
                _ => "set `framework: torch` and write `torchrun` in place of `python`, or remove `processes`",
            };
            let message = format!("`processes` asks for {count} processes here, but the command starts only one");
            return Some(Problem::at(shape.span, message, hint));
        }
    }
    None
}
