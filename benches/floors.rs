//! What nothing can be faster than.
//!
//! - `engine`: a table of what a cached stage costs
//! - `walk DIR`: the seconds that a bare parallel `stat` of a folder takes
//! - `ask PORT PATH...`: the seconds that a registry on loopback takes to answer a HEAD of each path, side by side

use std::io::{self, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwright_engine::{Execution, Failure, Graph, Key, Lookup, Outcome, Produced, Progress, Stage, StageKey, Store};
use rayon::prelude::*;

const RUNS: usize = 5;

struct Nothing(usize);

impl Stage for Nothing {
    type Facts = ();
    type Record = ();
    type Output = ();
    const KIND: &'static str = "nothing";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<(), Failure> {
        key.add("its number", self.0.to_le_bytes());
        Ok(())
    }

    async fn lookup(&self, _: StageKey, (): &mut (), record: Option<()>) -> Result<Lookup<()>, Failure> {
        Ok(record.map_or(Lookup::Miss, Lookup::Hit))
    }

    async fn run(&self, _: StageKey, (): ()) -> Result<Produced<(), ()>, Failure> {
        Ok(Produced::new((), Some(())))
    }
}

impl Progress for Nothing {}

/// Builds and runs a binary tree of stages, and counts those that were cached.
async fn execute(store: &Store, count: usize) -> Result<(Duration, usize), Failure> {
    let (began, mut graph, mut stages) = (Instant::now(), Graph::default(), Vec::new());
    for number in 0..count {
        stages.push(graph.add(number.to_string(), stages.get(number / 2).copied(), Nothing(number)).index());
    }
    let execution = Execution {
        store: store.clone(),
        scope: count.to_string(),
        parallelism: 8,
        progress: Arc::new(Nothing(0)),
        cancel: Default::default(),
    };
    let cached = execution.run(graph).await?.iter().filter(|report| report.outcome == Outcome::Cached).count();
    Ok((began.elapsed(), cached))
}

async fn engine() -> Result<(), Box<dyn std::error::Error>> {
    println!("| cached stages | median | spread | each | against 10,000 |\n| ---: | ---: | ---: | ---: | ---: |");
    let (folder, counts) = (tempfile::tempdir()?, [10_000, 100_000]);
    let store = |count: usize| Store::open(&folder.path().join(count.to_string()));
    for count in counts {
        execute(&store(count)?, count).await?;
    }
    rustix::fs::sync();
    // In turn, so that both sizes meet the same moods of the machine.
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..RUNS {
        for (count, times) in counts.into_iter().zip(&mut times) {
            let (time, cached) = execute(&store(count)?, count).await?;
            assert_eq!(cached, count);
            times.push(time.as_secs_f64());
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    for (count, own) in counts.into_iter().zip(&times) {
        let (median, spread) = (own[RUNS / 2], own[RUNS - 1] - own[0]);
        let (each, ratio) = (median * 1e6 / count as f64, median / times[0][RUNS / 2]);
        println!("| {count} | {median:.3} s | {spread:.3} s | {each:.1} µs | {ratio:.1}× |");
    }
    println!();
    Ok(())
}

fn walk(folder: &Path) -> usize {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let (folders, files): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    files.iter().filter(|file| file.metadata().is_ok()).count()
        + folders.par_iter().map(|inner| walk(&inner.path())).sum::<usize>()
}

fn ask(port: &str, paths: &[String]) -> io::Result<()> {
    let send = |path: &String| {
        let mut connection = TcpStream::connect(format!("127.0.0.1:{port}"))?;
        let accept = "Accept: application/vnd.oci.image.manifest.v1+json";
        let request = format!("HEAD /v2/{path} HTTP/1.1\r\nHost: localhost\r\n{accept}\r\nConnection: close\r\n\r\n");
        connection.write_all(request.as_bytes()).map(|()| connection)
    };
    for connection in paths.iter().map(send).collect::<io::Result<Vec<_>>>()? {
        let reply = io::read_to_string(connection)?;
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    }
    Ok(())
}

fn print_median(work: impl Fn() -> io::Result<()>) -> Result<(), Box<dyn std::error::Error>> {
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let began = Instant::now();
        work()?;
        times.push(began.elapsed());
    }
    times.sort();
    println!("{}", times[RUNS / 2].as_secs_f64());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match &words[..] {
        [task, folder] if task == "walk" => print_median(|| Ok(_ = walk(Path::new(folder)))),
        [task, port, paths @ ..] if task == "ask" => print_median(|| ask(port, paths)),
        _ => engine().await,
    }
}
