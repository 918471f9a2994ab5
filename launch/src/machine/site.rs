//! One run on this machine, as the supervisor sees and changes it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::time::Duration;

use async_trait::async_trait;
use podwright_spec::Backend as Place;
use tokio_util::sync::CancellationToken;

use super::disk::{create_atomically, write_atomically};
use super::keeper::{self, RankFolder};
use super::network::Network;
use super::{Machine, POLL, container, process};
use crate::backend::{RankId, Seen, Site};
use crate::error::Error;
use crate::internal::KEEP;
use crate::record::{Record, Status, decode, encode};

/// Each supervisor holds a shared lock on this file, by which keepers know whether there is one.
pub(super) const SUPERVISORS: &str = "supervisors.lock";

pub(super) struct MachineSite {
    machine: Machine,
    record: Record,
    ranks: BTreeMap<RankId, Seen>,
    presence: Option<File>,
}

impl MachineSite {
    pub(super) fn open(machine: Machine, record: Record) -> Result<Self, Error> {
        let mut site = Self { machine, record, ranks: BTreeMap::new(), presence: None };
        site.read()?;
        Ok(site)
    }

    fn read(&mut self) -> Result<(), Error> {
        let run = &self.record.run;
        let path = self.machine.run_folder(&run.name).join("status.json");
        self.record.status = decode(&run.name, &fs::read(&path).map_err(Error::io("read", &path))?)?;
        for attempt in 1..=self.record.status.attempt {
            for id in (0..run.gang.ranks.len()).map(|rank| RankId { attempt, rank }) {
                if self.ranks.get(&id).is_none_or(|seen| seen.alive) {
                    self.ranks.remove(&id);
                    self.ranks.extend(RankFolder(self.machine.rank_folder(run, id)).observe(id).map(|seen| (id, seen)));
                }
            }
        }
        Ok(())
    }

    fn lock(&self, name: &str, lock: fn(&File) -> std::io::Result<()>) -> Result<File, Error> {
        let path = self.machine.run_folder(&self.record.run.name).join(name);
        File::create(&path).and_then(|file| lock(&file).map(|()| file)).map_err(Error::io("lock", &path))
    }

    fn folders(&self, ranks: &[RankId]) -> Vec<RankFolder> {
        ranks.iter().map(|id| RankFolder(self.machine.rank_folder(&self.record.run, *id))).collect()
    }
}

#[async_trait]
impl Site for MachineSite {
    fn record(&self) -> &Record {
        &self.record
    }

    fn ranks(&self) -> Vec<Seen> {
        self.ranks.values().cloned().collect()
    }

    fn lag(&self) -> Duration {
        Duration::from_millis(if self.record.run.gang.backend == Place::Container { 1000 } else { 250 })
    }

    fn announce(&mut self) -> Result<(), Error> {
        self.presence = Some(self.lock(SUPERVISORS, File::lock_shared)?);
        Ok(())
    }

    async fn refresh(&mut self) -> Result<(), Error> {
        self.read()
    }

    async fn wait(&mut self) -> Result<(), Error> {
        tokio::time::sleep(POLL).await;
        self.read()
    }

    async fn store(&mut self, status: Status) -> Result<(), Error> {
        let _lock = self.lock("status.lock", File::lock)?;
        self.read()?;
        if self.record.status.serial + 1 == status.serial {
            write_atomically(&self.machine.run_folder(&self.record.run.name).join("status.json"), &encode(&status))?;
            self.record.status = status;
        }
        Ok(())
    }

    async fn create(&mut self, ranks: &[usize], cancel: &CancellationToken) -> Result<(), Error> {
        let (run, attempt) = (&self.record.run, self.record.status.attempt);
        let plan = process::prepare(&self.machine, run, attempt)?;
        let network =
            if run.gang.backend == Place::Container { Some(Network::open(run, attempt).await?) } else { None };
        for &rank in ranks.iter().take_while(|_| !cancel.is_cancelled()) {
            let folder = self.machine.rank_folder(run, RankId { attempt, rank });
            let task = match &network {
                Some(network) => container::task(&self.machine, run, rank, &plan, network),
                None => process::task(&self.machine, run, rank, &plan),
            };
            if let Some(lock) = create_atomically(&folder, |draft| keeper::prepare(draft, &task))? {
                let mut keeper = tokio::process::Command::from(self.machine.internal(KEEP, &folder));
                keeper.stdin(lock).spawn().map_err(Error::io("start", &self.machine.program))?;
            }
        }
        self.read()
    }

    async fn stop(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.folders(ranks).iter().try_for_each(RankFolder::ask_to_stop)?;
        self.read()
    }

    async fn abandon(&mut self, ranks: &[RankId]) -> Result<(), Error> {
        self.folders(ranks).iter().try_for_each(RankFolder::abandon)?;
        self.read()
    }

    async fn release(&mut self, attempt: u32) -> Result<(), Error> {
        let unkept: Vec<RankId> = self
            .ranks
            .values()
            .filter(|seen| seen.id.attempt == attempt && seen.exit_code.is_none())
            .map(|seen| seen.id)
            .collect();
        self.folders(&unkept).iter().for_each(RankFolder::kill_strays);
        if self.record.run.gang.backend == Place::Container {
            Network::remove(&self.record.run, attempt, &unkept).await;
        }
        process::forget_keys(&self.machine, &self.record.run, attempt);
        Ok(())
    }
}
