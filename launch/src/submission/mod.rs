//! Submissions: the plans of a whole DAG, stored at the backend and launched by one supervisor that outlives the caller.
//!
//! A submission's status says which run serves each job, and is written before that run is. So a supervisor that starts
//! again, or a second one, comes to the same runs.

mod cancel;
mod ledger;
mod record;
mod retry;
mod store;
mod submit;
mod supervision;

pub use self::cancel::cancel_submission;
pub use self::ledger::Ledger;
pub use self::record::{JobProgress, Submission, SubmissionPhase, SubmissionRecord, SubmissionStatus, Work};
pub use self::retry::outlast_outage;
pub use self::store::SubmissionStore;
pub use self::submit::{SubmitRequest, Submitted, submit};
pub use self::supervision::{Pass, supervise_submission};
