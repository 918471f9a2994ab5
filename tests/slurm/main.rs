//! Jobs on a real 3-node Slurm with Apptainer, as an ordinary user. `tests/cluster/suite` sets it up and runs these.

#[path = "../harness/mod.rs"]
mod harness;

mod citizen;
mod dev;
mod disruptions;
mod failures;
mod frameworks;
mod images;
mod reach;
mod refusals;
mod runs;
mod scripts;
mod site;
mod submissions;
mod text;
