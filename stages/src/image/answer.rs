//! What a registry last said of one thing. A yes or no serves for a while, and a failure only those who waited for it.

use std::time::{Duration, Instant, SystemTime};

use podwright_engine::Failure;
use tokio::sync::Mutex;

/// After a long build, what the registry said at the start is asked again.
const LASTS: Duration = Duration::from_secs(30);

struct Said {
    result: Result<bool, Failure>,
    at: Instant,
    /// By the clock that goes on while a laptop sleeps.
    date: SystemTime,
}

#[derive(Default)]
pub(super) struct Answer(Mutex<Option<Said>>);

impl Answer {
    pub(super) async fn get(&self, ask: impl Future<Output = Result<bool, Failure>>) -> Result<bool, Failure> {
        let asked = Instant::now();
        let is_fresh = |said: &Said| said.result.is_ok() && said.date.elapsed().is_ok_and(|age| age < LASTS);
        let mut last = self.0.lock().await;
        match last.as_ref().filter(|said| said.at > asked || is_fresh(said)) {
            Some(said) => said.result.clone(),
            None => last.insert(Said { result: ask.await, at: Instant::now(), date: SystemTime::now() }).result.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn fail() -> Result<bool, Failure> {
        tokio::task::yield_now().await;
        Err(Failure::new("away", ""))
    }

    #[tokio::test]
    async fn a_failure_serves_only_those_who_waited_for_it() {
        let answer = Answer::default();
        let (first, waiting) = tokio::join!(answer.get(fail()), answer.get(async { Ok(true) }));
        assert!(first.is_err() && waiting.is_err());
        assert!(answer.get(async { Ok(true) }).await.unwrap());
    }

    #[tokio::test]
    async fn an_old_answer_is_asked_for_again() {
        let answer = Answer::default();
        assert!(answer.get(async { Ok(true) }).await.unwrap() && answer.get(fail()).await.unwrap());
        answer.0.lock().await.as_mut().unwrap().date -= LASTS;
        assert!(!answer.get(async { Ok(false) }).await.unwrap());
    }
}
