//! No one is there to run a supervisor's command again, so it waits for as long as an outage lasts.

use super::store::SubmissionStore;
use crate::error::Error;
use crate::observer::Observer;

/// Tries again after each error that may pass.
pub async fn outlast_outage<T, F: Future<Output = Result<T, Error>>>(
    store: &dyn SubmissionStore,
    observer: &dyn Observer,
    attempt: impl Fn() -> F,
) -> Result<T, Error> {
    let mut has_warned = false;
    loop {
        match attempt().await {
            Err(error) if error.is_transient() => {
                if !has_warned {
                    observer.warn(format!("{error}; Podwright keeps trying"));
                    has_warned = true;
                }
                store.pause().await;
            }
            result => return result,
        }
    }
}
