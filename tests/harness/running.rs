//! A program under way, and what it printed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use super::{Summary, eventually, shell};

pub struct Running {
    child: Child,
    streams: [Arc<Mutex<Vec<u8>>>; 2],
    readers: Vec<std::thread::JoinHandle<()>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let streams = [Arc::<Mutex<Vec<u8>>>::default(), Arc::default()];
        let pipes: [Box<dyn Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        let read = |(pipe, stream): (Box<dyn Read + Send>, Arc<Mutex<Vec<u8>>>)| {
            std::thread::spawn(move || {
                let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
                while pipe.read_until(b'\n', &mut line).unwrap() > 0 {
                    stream.lock().unwrap().append(&mut line);
                }
            })
        };
        Self { child, readers: pipes.into_iter().zip(streams.clone()).map(read).collect(), streams }
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&self.streams[stream].lock().unwrap()).into_owned()
    }

    pub fn printed(&self) -> String {
        self.text(0) + &self.text(1)
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        self.wait_until(text, |printed| printed.contains(text))
    }

    /// `text` says what `is_printed` looks for.
    #[track_caller]
    pub fn wait_until(&mut self, text: &str, is_printed: impl Fn(&str) -> bool) -> &mut Self {
        let is_there = eventually(text, || {
            let has_ended = self.readers.iter().all(|reader| reader.is_finished());
            Some(is_printed(&self.printed())).filter(|is_there| *is_there || has_ended)
        });
        assert!(is_there, "it ended without printing {text:?}:\n{}", self.printed());
        self
    }

    /// `INT`, `TERM` or `KILL`.
    pub fn signal(&mut self, name: &str) -> &mut Self {
        shell(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]));
        self
    }

    #[track_caller]
    pub fn finish(&mut self) -> Output {
        let status = eventually("the program's end", || self.child.try_wait().unwrap());
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        let output = Output { code: status.code().unwrap_or(-1), stdout: self.text(0), stderr: self.text(1) };
        assert!(!output.stderr.contains("panicked at") || output.stderr.contains("] thread"), "{}", output.stderr);
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("it had printed:\n{}", self.printed());
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Expects the text on either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// What the rank `job/role-index` wrote, without the prefix.
    pub fn log(&self, rank: &str) -> Vec<&str> {
        let prefix = format!("[{rank}] ");
        self.stdout.lines().chain(self.stderr.lines()).filter_map(|line| line.strip_prefix(&prefix)).collect()
    }

    #[track_caller]
    pub fn summary(&self) -> Summary {
        Summary(
            serde_json::from_str(&self.stdout)
                .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr)),
        )
    }
}
