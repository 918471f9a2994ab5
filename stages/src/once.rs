//! Work that several stages may ask for.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use podwright_engine::Failure;

/// Does the work for each key once, however many ask at the same time. A failure is not remembered.
pub(crate) struct Once<K, V> {
    attempts: Mutex<HashMap<K, Arc<LastAttempt<V>>>>,
    /// How long a value is used. `None` is without limit.
    lifetime: Option<Duration>,
}

/// Locked during the work, so that others wait for its result.
type LastAttempt<V> = tokio::sync::Mutex<Option<Attempt<V>>>;

struct Attempt<V> {
    result: Result<V, Failure>,
    began: Instant,
    /// By the wall clock, which also advances while a laptop sleeps.
    ended: SystemTime,
}

impl<K, V> Default for Once<K, V> {
    fn default() -> Self {
        Self { attempts: Mutex::default(), lifetime: None }
    }
}

impl<K: Eq + Hash, V: Clone> Once<K, V> {
    /// Does the work again when its value is older than `lifetime`.
    pub(crate) fn expiring(lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), ..Self::default() }
    }

    /// A caller gets another's failure only if that attempt began after the call. So an outage that is over fails
    /// nobody, and those who wait during an outage share one more attempt instead of making one each.
    pub(crate) async fn get(&self, key: K, work: impl Future<Output = Result<V, Failure>>) -> Result<V, Failure> {
        let asked = Instant::now();
        let last = Arc::clone(self.attempts.lock().entry(key).or_default());
        let mut last = last.lock().await;
        if let Some(attempt) = &*last
            && (attempt.began > asked || self.has_fresh_value(attempt))
        {
            return attempt.result.clone();
        }
        let began = Instant::now();
        let result = work.await;
        *last = Some(Attempt { result: result.clone(), began, ended: SystemTime::now() });
        result
    }

    fn has_fresh_value(&self, attempt: &Attempt<V>) -> bool {
        let is_fresh = |lifetime| attempt.ended.elapsed().is_ok_and(|age| age < lifetime);
        attempt.result.is_ok() && self.lifetime.is_none_or(is_fresh)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn fail(message: &str) -> Result<u32, Failure> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Err(Failure::new(message, ""))
    }

    #[tokio::test]
    async fn a_value_is_made_once_and_a_failure_is_forgotten() {
        let once = Once::default();
        assert!(once.get("key", fail("outage")).await.is_err());
        assert_eq!(once.get("key", async { Ok(1) }).await.unwrap(), 1);
        assert_eq!(once.get("key", async { Ok(2) }).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn those_who_wait_for_a_failing_attempt_share_one_more() {
        let once = Once::default();
        let results = tokio::join!(once.get("key", fail("a")), once.get("key", fail("b")), once.get("key", fail("c")));
        assert_eq!(<[_; 3]>::from(results).map(|result| result.unwrap_err().message), ["a", "b", "b"]);
    }

    #[tokio::test]
    async fn an_old_value_is_made_again() {
        for (lifetime, expected) in [(Duration::from_secs(3600), 1), (Duration::ZERO, 2)] {
            let once = Once::expiring(lifetime);
            once.get("key", async { Ok(1) }).await.unwrap();
            assert_eq!(once.get("key", async { Ok(2) }).await.unwrap(), expected);
        }
    }
}
