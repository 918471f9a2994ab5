//! Bounds on a workflow, well above real use, so that a runaway file is refused quickly and in little memory.

pub(crate) const FILE_BYTES: usize = 1 << 20;
pub(crate) const DEPTH: usize = 64;
/// Values, once aliases are expanded.
pub(crate) const NODES: usize = 250_000;
/// Text, once aliases, params and overrides are expanded.
pub(crate) const EXPANDED_BYTES: usize = 16 << 20;
pub(crate) const RANKS_IN_JOB: u32 = 10_000;
pub(crate) const RANKS_IN_WORKFLOW: usize = 100_000;
/// Of all swept jobs together.
pub(crate) const CELLS: usize = 10_000;
/// Pairs of a job or cell and a cell that it needs.
pub(crate) const NEEDED_CELLS: usize = 250_000;
pub(crate) const OVERRIDES_IN_ROLE: usize = 1_000;
pub(crate) const PROBLEMS: usize = 100;
