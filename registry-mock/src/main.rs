//! `registry-mock [ADDRESS]` serves until it is stopped, and prints its address and then each request.

use std::process::ExitCode;
use std::time::Duration;

use podwright_registry_mock::Registry;

fn main() -> ExitCode {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:0".to_owned());
    let registry = match Registry::start_at(&address) {
        Ok(registry) => registry,
        Err(error) => {
            eprintln!(
                "error: cannot listen on {address}: {error}\nusage: registry-mock [ADDRESS], such as 127.0.0.1:5000"
            );
            return ExitCode::from(2);
        }
    };
    println!("{}", registry.host());
    let mut printed = 0;
    loop {
        for request in registry.requests().into_iter().skip(printed) {
            println!("{} {} {} {}", request.method, request.path, request.status, request.bytes_in);
            printed += 1;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
