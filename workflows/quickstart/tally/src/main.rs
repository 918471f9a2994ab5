//! Workers count the words in their share of a file's lines, and rank 0 adds the counts up.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{env, fs, thread};

fn main() -> Result<(), Box<dyn Error>> {
    let leader = format!("{}:{}", env::var("PODWRIGHT_LEADER")?, env::var("PODWRIGHT_PORT")?);
    let workers = env::var("PODWRIGHT_SIZE")?.parse::<usize>()? - 1;
    match env::args().nth(2) {
        Some(file) => count(&file, &leader, workers),
        None => collect(&leader, workers),
    }
}

fn count(file: &str, leader: &str, workers: usize) -> Result<(), Box<dyn Error>> {
    let index: usize = env::var("PODWRIGHT_INDEX")?.parse()?;
    let words = fs::read_to_string(file)?.lines().skip(index).step_by(workers).flat_map(str::split_whitespace).count();
    println!("counted {words} words");
    // Rank 0 may not be listening yet.
    loop {
        match TcpStream::connect(leader) {
            Ok(mut stream) => return Ok(write!(stream, "{words}")?),
            Err(_) => thread::sleep(Duration::from_millis(20)),
        }
    }
}

fn collect(leader: &str, workers: usize) -> Result<(), Box<dyn Error>> {
    let mut total = 0;
    for stream in TcpListener::bind(leader)?.incoming().take(workers) {
        let mut count = String::new();
        stream?.read_to_string(&mut count)?;
        total += count.parse::<usize>()?;
    }
    println!("{workers} workers counted {total} words");
    Ok(())
}
