//! Answers the requests about runs.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use super::submit::all_options;
use super::variables::{read_variables, write_variables};
use super::{Server, blocking, logs};
use crate::backends::machine::{children, log_reader};
use crate::backends::slurm::components::components;
use crate::backends::slurm::protocol::{Answer, Raw, RunRequest, RunsRequest, StoredRecord, pack};
use crate::backends::slurm::root::{
    RUN_FILE, create_parent, io_error, publish, read_file, removed, replace_file, status_register,
};
use crate::backends::slurm::{scheduler, script, setup_lines, uses_apptainer};
use crate::error::Error;
use crate::names::is_name;
use crate::record::Run;
use crate::stored::{decode_run, decode_status};

impl Server {
    pub(super) async fn answer_about_runs(self: Arc<Self>, request: RunsRequest) -> Answer {
        Ok(match request {
            RunsRequest::List { prefix } => pack(&blocking(move || Ok(self.list(&prefix))).await?),
            RunsRequest::Load { name } => pack(&self.load(&name)?),
            RunsRequest::Check { name, run, asks_slurm } => {
                pack(&self.check(&decode_run(&name, &run.0)?, asks_slurm).await?)
            }
            RunsRequest::Insert { name, run, status } => pack(&self.insert(&name, &run.0, &status.0)?),
            RunsRequest::Owner { output } => {
                pack(&self.root.owner(&output).read()?.map(|owner| String::from_utf8_lossy(&owner.bytes).into_owned()))
            }
            RunsRequest::SwapOwner { output, expected, owner } => {
                let register = self.root.owner(&output);
                let latest = register.read()?;
                let is_expected = latest.as_ref().map(|it| &it.bytes[..]) == expected.as_ref().map(String::as_bytes);
                create_parent(&register.path(0))?;
                pack(&(is_expected && register.write(latest.map_or(0, |it| it.serial + 1), owner.as_bytes())?))
            }
        })
    }

    pub(super) async fn answer_about_run(self: Arc<Self>, name: &str, id: &str, request: RunRequest) -> Answer {
        // The run may have been removed, and a new one have taken its name.
        let Some(run) = self.root.read_run(name)?.filter(|run| run.id == id) else {
            return if matches!(request, RunRequest::Remove) { Ok(pack(&())) } else { Err(removed(name)) };
        };
        let log = |rank| self.root.rank_log(name, rank);
        Ok(match request {
            RunRequest::Watch { unless } => pack(&self.watch(name, unless).await?),
            RunRequest::Store { status } => {
                self.root.swap_status(name, &decode_status(name, &status.0)?)?;
                pack(&self.snapshot(name).await?)
            }
            RunRequest::PassVariables(values) => {
                let path = self.root.variables_file(name);
                if !path.exists() && !self.root.read_status(name)?.is_finished() {
                    write_variables(&path, values)?;
                }
                pack(&())
            }
            RunRequest::Submit => {
                self.submit(&run).await?;
                self.trim_unpacked_now_and_then();
                pack(&self.snapshot(name).await?)
            }
            RunRequest::CancelJob => {
                self.cancel_job(&run).await?;
                pack(&self.snapshot(name).await?)
            }
            RunRequest::Remove => pack(&blocking(move || self.root.discard(&self.root.run_folder(&run.name))).await?),
            RunRequest::ReadLog { rank, from, with_times, waits } => {
                let path = log(rank);
                pack(&logs::read(&path, from, with_times, waits).await.map_err(io_error("read", &path))?)
            }
            RunRequest::LogTail(rank) => pack(&Raw(log_reader::tail(&log(rank)))),
            RunRequest::LastWrites(ranks) => {
                let writes = ranks.into_iter().filter_map(|rank| Some((rank, log_reader::last_write(&log(rank))?)));
                pack(&writes.collect::<BTreeMap<_, _>>())
            }
        })
    }

    /// The values of the run's `passEnv`.
    pub(in crate::backends::slurm) fn passed_variables(&self, run: &str) -> Result<BTreeMap<String, String>, Error> {
        read_variables(&self.root.variables_file(run))
    }

    /// Leaves out records that cannot be read.
    fn list(&self, prefix: &str) -> Vec<StoredRecord> {
        let folders = children(&self.root.runs()).into_iter().filter(|child| child.name.starts_with(prefix));
        folders.filter_map(|child| self.load(&child.name).ok()?).collect()
    }

    fn load(&self, name: &str) -> Result<Option<StoredRecord>, Error> {
        if !is_name(name) {
            return Ok(None);
        }
        let folder = self.root.run_folder(name);
        let Some(run) = read_file(&folder.join(RUN_FILE))? else { return Ok(None) };
        let Some(status) = status_register(folder).read()? else { return Ok(None) };
        Ok(Some(StoredRecord {
            name: name.to_owned(),
            has_output: self.root.outputs().join(decode_run(name, &run)?.output).is_dir(),
            job: self.root.read_claim(name)?.and_then(|claim| claim.id),
            run: Raw(run),
            status: Raw(status.bytes),
        }))
    }

    fn insert(&self, name: &str, run: &[u8], status: &[u8]) -> Result<bool, Error> {
        let decoded = decode_run(name, run)?;
        let draft = self.root.new_draft()?;
        replace_file(&draft.0.join(RUN_FILE), run)?;
        status_register(draft.0.clone()).write(0, status)?;
        let is_new = publish(&draft.0, &self.root.run_folder(name))?;
        if is_new {
            let output = self.root.outputs().join(&decoded.output);
            // The job's supervisor tries again, and reports a failure.
            _ = fs::create_dir_all(output);
        }
        Ok(is_new)
    }

    async fn check(self: &Arc<Self>, run: &Run, asks_slurm: bool) -> Result<(), Error> {
        let gang = run.gang();
        for shape in &gang.shapes {
            if !self.has_bundle(shape.payload.bundle_id())? {
                let message = format!("the code of job {} is gone from the cluster", run.plan.job);
                return Err(Error::new(message, "launch it from its workflow with `podwright run`"));
            }
            let (server, id) = (Arc::clone(self), shape.payload.bundle_id().to_owned());
            blocking(move || server.unpack_large_layers(&id)).await?;
        }
        if uses_apptainer(gang) {
            self.check_apptainer(setup_lines(gang)).await?;
        }
        // sbatch checks each component alone, and such a job would wait for ever.
        let components = components(gang);
        if components.len() > 1 {
            let nodes_of = |options: &BTreeMap<String, String>| options.get("nodes").and_then(|it| it.parse().ok());
            let needed: usize = components.iter().map(|component| nodes_of(&component.options).unwrap_or(1)).sum();
            if let Ok(present @ 1..) = scheduler::node_count().await
                && needed > present
            {
                return Err(Error::misuse(
                    format!("job {} needs {needed} nodes, and the cluster has {present}", run.plan.job),
                    "ranks share a node only if they name the same `node`, or have the same `resources` and `slurm`",
                ));
            }
        }
        if asks_slurm {
            let script = script::batch_script(run, &self.root, &self.program);
            scheduler::submit(&script, &all_options(run), &["--test-only"]).await?;
        }
        Ok(())
    }
}
