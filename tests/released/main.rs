//! What users of version 0.1.0 have stored still works, and their workflows get the same names and digests.
//!
//! `make-fixtures` had that version write `stored/`. A failure here is a broken promise: mend the code, never the fixture.

#[path = "../harness/mod.rs"]
mod harness;

mod fixtures;
mod names;
mod records;
mod registry;
