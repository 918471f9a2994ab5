//! Lets a program that a shell starts in a container hear SIGTERM.
//!
//! Only a container's first process gets the signal. A shell does not pass it on, and when the shell ends, everything
//! else in the container is killed. So a second shell stands in front, and the image needs nothing that it did not.

pub(crate) const SCRIPT: &str = include_str!("shell.sh");
const SHELLS: [&str; 4] = ["sh", "dash", "ash", "bash"];

/// A command that does not begin with a shell stays as it is. The user's words stay words of their own.
pub(crate) fn pass_on_sigterm(command: Vec<String>) -> Vec<String> {
    let is_shell = |program: &&String| SHELLS.contains(&program.rsplit('/').next().unwrap_or_default());
    let Some(shell) = command.first().filter(is_shell) else { return command };
    let lines: Vec<&str> = SCRIPT.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    let mut wrapped = vec![shell.clone(), "-c".to_owned(), lines.join("\n"), "podwright".to_owned()];
    wrapped.extend(command);
    wrapped
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    /// It is no shell itself, so its children are its own business. `timeout` passes SIGTERM on, and waits.
    const PROGRAM: &str = "timeout --foreground 600 sh save.sh";
    const SAVE: &str = "trap 'sleep 0.5; echo saving; kill $! && touch saved; exit' TERM; sleep 600 & echo up; wait";

    fn wrapped(shell: &str, text: &str) -> Command {
        let words = pass_on_sigterm(shell.split(' ').chain([text]).map(str::to_owned).collect());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    #[test]
    fn the_program_saves_before_the_command_ends_and_nothing_follows_it() {
        let texts = [
            "{}",
            "cd . && {}; touch next",
            "{} | grep --line-buffered . | tee log",
            "{} & wait",
            "sh -c '{}; true'; touch next",
            "trap '[ -e saved ] || touch next; exit' TERM EXIT; {} & wait",
        ];
        for shell in ["/bin/sh -c", "bash -ec"] {
            for text in texts {
                let folder = tempfile::tempdir().unwrap();
                std::fs::write(folder.path().join("save.sh"), SAVE).unwrap();
                let mut command = wrapped(shell, &text.replace("{}", PROGRAM));
                let mut child = command.current_dir(&folder).stdout(Stdio::piped()).spawn().unwrap();
                let mut output = BufReader::new(child.stdout.take().unwrap());
                output.read_line(&mut String::new()).unwrap();
                kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
                child.wait().unwrap();
                assert!(folder.path().join("saved").exists(), "{shell}: {text}");
                assert!(!folder.path().join("next").exists(), "{shell}: {text}");
            }
        }
    }

    #[test]
    fn the_text_and_its_exit_code_pass_through() {
        let output = wrapped("/bin/sh -c", "echo \"$0\" $# '$(x) \"'; exit 7").output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"/bin/sh 0 $(x) \"\n"[..]));
        let list = ["python", "-c", "pass"].map(str::to_owned).to_vec();
        assert_eq!(pass_on_sigterm(list.clone()), list);
    }
}
