//! Picks the few lines of a log that are kept with a cause: its last, or under torchrun those of the first error.

const LINES: usize = 15;
const LONGEST_LINE: usize = 300;
/// An exception's message may go on for pages, as a C++ stack does.
const MESSAGE_LINES: usize = 5;
const TRACEBACK: &str = "Traceback (most recent call last):";

/// The lines are as a terminal would have left them.
pub(crate) fn last_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let mut lines = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        // A progress bar redraws its line after each `\r`.
        lines.push(line.rsplit('\r').next().unwrap_or(line));
    }
    let lines = without_torchrun_report(&lines).unwrap_or(lines);
    let printable = |line: &&str| line.chars().filter(|c| *c == '\t' || !c.is_control()).take(LONGEST_LINE).collect();
    lines[lines.len().saturating_sub(LINES)..].iter().map(printable).collect()
}

/// When a process fails, torchrun logs its exit code, and then prints a traceback and a table of its own.
fn without_torchrun_report<'a>(lines: &[&'a str]) -> Option<Vec<&'a str>> {
    let table = lines.iter().rposition(|line| line.contains(".errors.ChildFailedError"))?;
    let report = lines[..table].iter().rposition(|line| line.contains("failed (exitcode: "))?;
    let mut output = lines[..report].to_vec();
    output.retain(|line| !(line.contains("Sending process ") && line.contains(" closing signal ")));
    let mut shown = first_labelled_error(&output).unwrap_or_else(|| first_of_the_last_errors(&output));
    // Python exits with 1 after a traceback. Any other code is news, and torchrun's own hides it.
    if shown.is_empty() || !lines[report].contains("(exitcode: 1)") {
        shown.push(lines[report]);
    }
    Some(shown)
}

/// Once a process has joined its group, torch puts `[rankN]: ` before each line of the traceback that ends it.
fn first_labelled_error<'a>(lines: &[&'a str]) -> Option<Vec<&'a str>> {
    let label = lines.iter().find_map(|line| {
        let before = line.strip_suffix(TRACEBACK)?;
        Some(&before[before.rfind("[rank")?..])
    })?;
    let own_lines: Vec<&str> = lines.iter().filter_map(|line| Some(line.split_once(label)?.1)).collect();
    Some(up_to_exception(&own_lines).to_vec())
}

/// Processes that fail together print their tracebacks one after another. One that the program handled, and ran on
/// after, has other output behind it.
fn first_of_the_last_errors<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let mut shown = lines;
    let mut end = lines.len();
    while let Some(exception) = last_exception(&lines[..end]) {
        let following = &lines[exception.message..end];
        if following.len() > MESSAGE_LINES {
            break;
        }
        let is_chained =
            |line: &&str| line.starts_with("During handling of") || line.starts_with("The above exception");
        if !following.iter().any(is_chained) {
            shown = &lines[..end];
        }
        end = exception.traceback;
    }
    // A handled exception may be just before the real one, so the last is always named too.
    let last = last_exception(lines).filter(|last| last.message >= shown.len());
    let mut shown = shown.to_vec();
    if let Some(last) = last {
        shown.extend(["[...]", lines[last.message]]);
    }
    shown
}

/// The positions of a traceback's heading, and of the line that names its exception.
struct Exception {
    traceback: usize,
    message: usize,
}

fn last_exception(lines: &[&str]) -> Option<Exception> {
    let traceback = lines.iter().rposition(|line| line.ends_with(TRACEBACK))?;
    let frames = lines[traceback + 1..].iter().position(|line| !line.starts_with(' '))?;
    Some(Exception { traceback, message: traceback + 1 + frames })
}

fn up_to_exception<'a, 'b>(lines: &'b [&'a str]) -> &'b [&'a str] {
    match last_exception(lines) {
        Some(exception) => &lines[..lines.len().min(exception.message + MESSAGE_LINES)],
        None => lines,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traceback(label: &str, exception: &str) -> String {
        format!("{label}{TRACEBACK}\n{label}  File \"train.py\", line 9\n{label}    step()\n{label}{exception}\n")
    }

    fn under_torchrun(output: &str, code: i32) -> Vec<String> {
        let report = format!(
            "W0101 api.py:897] Sending process 8 closing signal SIGTERM\nE0101 api.py:869] failed (exitcode: {code}) \
             local_rank: 0 (pid: 7)\n{}{}",
            traceback("", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
            "=====\n".repeat(20)
        );
        last_lines(format!("{output}{report}").as_bytes())
    }

    #[test]
    fn the_first_process_to_fail_is_shown() {
        for [first, second] in [["[rank1]: ", "[rank0]: "], ["", ""]] {
            let handled = traceback("", "OSError: handled") + &"step\n".repeat(10);
            let output = handled + &traceback(first, "ValueError: real") + &traceback(second, "RuntimeError: peer");
            let shown = under_torchrun(&output, 1);
            let first_part = shown.split(|line| line == "[...]").next().unwrap();
            assert_eq!(first_part.last().unwrap(), "ValueError: real");
        }
    }

    #[test]
    fn an_exception_that_was_handled_just_before_does_not_hide_the_real_one() {
        let output = traceback("", "ImportError: handled") + "step\n" + &traceback("", "MemoryError: real");
        assert_eq!(under_torchrun(&output, 1).last().unwrap(), "MemoryError: real");
    }

    #[test]
    fn of_a_chain_of_exceptions_the_last_is_shown() {
        let link = "During handling of the above exception, another exception occurred:\n";
        let output = traceback("", "KeyError: inner") + link + &traceback("", "ValueError: outer");
        assert_eq!(under_torchrun(&output, 1).last().unwrap(), "ValueError: outer");
    }

    #[test]
    fn a_long_message_does_not_push_out_the_exception() {
        let output = traceback("[rank0]: ", "RuntimeError: NCCL") + &"[rank0]: frame\n".repeat(40);
        assert!(under_torchrun(&output, 1).contains(&"RuntimeError: NCCL".to_owned()));
    }

    #[test]
    fn a_process_that_was_killed_keeps_its_signal() {
        assert_eq!(
            under_torchrun("step 1\n", -9),
            ["step 1", "E0101 api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 7)"]
        );
    }

    #[test]
    fn any_other_log_gives_its_last_lines() {
        let lines = last_lines((traceback("", "OSError: handled") + &"step\n".repeat(20) + "1%\r99%\n").as_bytes());
        assert_eq!((lines.len(), lines.last().unwrap().as_str()), (LINES, "99%"));
    }
}
