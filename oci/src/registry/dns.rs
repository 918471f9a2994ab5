//! Looks a host up once for connections that open together. The system's resolver may have no cache, and takes a
//! thread for each question.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::Mutex;

/// Short, so that a retry soon follows a registry that has moved.
const ANSWER_LIFETIME: Duration = Duration::from_secs(2);

struct Answer {
    at: Instant,
    addresses: Result<Vec<SocketAddr>, String>,
}

impl Answer {
    /// A failure is given only to those who waited for it.
    fn is_usable(&self, asked: Instant) -> bool {
        self.at > asked || (self.addresses.is_ok() && self.at.elapsed() < ANSWER_LIFETIME)
    }
}

#[derive(Default)]
pub(super) struct Resolver(Arc<Mutex<HashMap<String, Answer>>>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let answers = Arc::clone(&self.0);
        let asked = Instant::now();
        Box::pin(async move {
            let host = name.as_str();
            // Held during the look-up, so that the others wait for its answer.
            let mut answers = answers.lock().await;
            if !answers.get(host).is_some_and(|answer| answer.is_usable(asked)) {
                let found = tokio::net::lookup_host((host, 0)).await;
                let addresses = found.map(Iterator::collect).map_err(|error| error.to_string());
                answers.insert(host.to_owned(), Answer { at: Instant::now(), addresses });
            }
            Ok(Box::new(answers[host].addresses.clone()?.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn resolved_after(age: Duration, answer: Result<Vec<SocketAddr>, String>) -> Vec<SocketAddr> {
        let resolver = Resolver::default();
        resolver.0.lock().await.insert("localhost".to_owned(), Answer { at: Instant::now() - age, addresses: answer });
        resolver.resolve("localhost".parse().unwrap()).await.unwrap().collect()
    }

    #[tokio::test]
    async fn only_a_fresh_success_is_used_again() {
        let made_up = vec![SocketAddr::from(([127, 0, 0, 9], 0))];
        assert_eq!(resolved_after(Duration::ZERO, Ok(made_up.clone())).await, made_up);
        assert_ne!(resolved_after(ANSWER_LIFETIME, Ok(made_up.clone())).await, made_up);
        assert!(!resolved_after(Duration::ZERO, Err("no such host".to_owned())).await.is_empty());
    }
}
