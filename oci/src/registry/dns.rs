//! Looks a host up once for connections that open together. The system's resolver may have no cache, and takes a
//! thread for each question.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::Mutex;

/// Short, so that a retry soon follows a registry that has moved.
const ANSWERS_LAST: Duration = Duration::from_secs(2);

type Answer = (Instant, Result<Vec<SocketAddr>, String>);

#[derive(Default)]
pub(super) struct Resolver(Arc<Mutex<HashMap<String, Answer>>>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let (answers, asked) = (Arc::clone(&self.0), Instant::now());
        Box::pin(async move {
            // Held during the look-up, so that the others wait for its answer. A failure serves only those.
            let (mut answers, host) = (answers.lock().await, name.as_str());
            let serves = |(at, found): &Answer| *at > asked || (found.is_ok() && at.elapsed() < ANSWERS_LAST);
            if !answers.get(host).is_some_and(serves) {
                let found = tokio::net::lookup_host((host, 0)).await;
                let found = found.map(Iterator::collect).map_err(|error| error.to_string());
                answers.insert(host.to_owned(), (Instant::now(), found));
            }
            Ok(Box::new(answers[host].1.clone()?.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn resolved_after(age: Duration, answer: Result<Vec<SocketAddr>, String>) -> Vec<SocketAddr> {
        let resolver = Resolver::default();
        resolver.0.lock().await.insert("localhost".to_owned(), (Instant::now() - age, answer));
        resolver.resolve("localhost".parse().unwrap()).await.unwrap().collect()
    }

    #[tokio::test]
    async fn only_a_fresh_success_is_used_again() {
        let made_up = vec![SocketAddr::from(([127, 0, 0, 9], 0))];
        assert_eq!(resolved_after(Duration::ZERO, Ok(made_up.clone())).await, made_up);
        assert_ne!(resolved_after(ANSWERS_LAST, Ok(made_up.clone())).await, made_up);
        assert!(!resolved_after(Duration::ZERO, Err("no such host".to_owned())).await.is_empty());
    }
}
