//! The rule for trying again: pauses grow, and both the tries and the time spent waiting are bounded.

use std::time::Duration;

use tokio::time::sleep;

use super::Remote;
use crate::error::{Error, Retry};

const MOST_TRIES: u32 = 15;
/// For faults that are `Retry::FewTimes`.
const FEW_TRIES: u32 = 4;
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);
/// The most that a registry may ask one request to wait, in all.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// Counts the tries of one operation.
#[derive(Default)]
pub(super) struct Tries {
    all: u32,
    /// Those that ended in a fault that is `Retry::FewTimes`.
    unpromising: u32,
    waited: Duration,
}

impl Tries {
    /// Waits before the next try, or gives the error back if there is to be none.
    pub(super) async fn wait(&mut self, remote: &Remote, mut error: Error) -> Result<(), Error> {
        self.all += 1;
        if error.retry == Retry::FewTimes {
            self.unpromising += 1;
        }
        let jitter = 0.75 + fastrand::f64() / 2.0;
        let backoff = (Duration::from_millis(12) * (1 << self.all)).min(LONGEST_BACKOFF).mul_f64(jitter);
        let pause = match error.retry {
            Retry::Never => return Err(error),
            Retry::After(asked) => asked.max(backoff),
            Retry::FewTimes => backoff * 4,
            Retry::ManyTimes => backoff,
        };
        self.waited = self.waited.saturating_add(pause);
        if self.all == MOST_TRIES || self.unpromising == FEW_TRIES || self.waited > LONGEST_WAIT {
            error.message += &format!(" (tries: {})", self.all);
            return Err(error.retry(Retry::Never));
        }
        (remote.client.settings.trace)(format!("{error}; trying again in {pause:.1?}"));
        sleep(pause).await;
        Ok(())
    }
}

impl Remote {
    pub(super) async fn retrying<T, F: Future<Output = Result<T, Error>>>(
        &self,
        operation: impl Fn() -> F,
    ) -> Result<T, Error> {
        let mut tries = Tries::default();
        loop {
            // Nested whole, these futures overflow a thread's stack, so each level is boxed.
            match Box::pin(operation()).await {
                Ok(value) => return Ok(value),
                Err(error) => tries.wait(self, error).await?,
            }
        }
    }
}
