//! Generates samples of `y = 2a - 3b + 1`: `generator serve` to whoever connects, and `generator print` to stdout.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;

fn write_samples(seed: u64, out: &mut impl Write) -> io::Result<()> {
    let mut state = seed;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f64 / f64::from(1 << 23) - 1.0
    };
    (0..256).try_for_each(|_| {
        let (a, b) = (random(), random());
        writeln!(out, "{a} {b} {}", 2.0 * a - 3.0 * b + 1.0)
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().nth(1).as_deref() == Some("print") {
        return Ok(write_samples(u64::MAX, &mut io::stdout().lock())?);
    }
    for stream in TcpListener::bind(("0.0.0.0", std::env::var("DATA_PORT")?.parse()?))?.incoming() {
        let (mut stream, mut seed) = (stream?, String::new());
        BufReader::new(&stream).read_line(&mut seed)?;
        write_samples(seed.trim().parse()?, &mut stream)?;
    }
    Ok(())
}
