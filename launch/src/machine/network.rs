//! The network of one attempt's containers.
//!
//! Each rank has a fixed address, which its peers find in their hosts files. An engine's DNS would pass the name of a
//! rank that has not started yet to the outside, which answers late or with a stranger's address.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::Value;

use super::container::Engine;
use crate::backend::RankId;
use crate::error::Error;
use crate::record::Run;

const MOST_TRIES: usize = 20;

pub(super) struct Network {
    pub name: String,
    subnet: (Ipv4Addr, u32),
}

fn name(run: &Run, attempt: u32) -> String {
    run.object_name(attempt, "net")
}

/// `None` if there is no such network.
async fn subnet(engine: &Engine, name: &str) -> Option<(Ipv4Addr, u32)> {
    let listing: Value = serde_json::from_str(&engine.run(&["network", "inspect", name]).await.ok()?).ok()?;
    let text =
        ["/0/IPAM/Config/0/Subnet", "/0/subnets/0/subnet"].iter().find_map(|path| listing.pointer(path)?.as_str())?;
    let (address, bits) = text.split_once('/')?;
    Some((address.parse().ok()?, bits.parse().ok().filter(|bits| (1..=30).contains(bits))?))
}

async fn create(engine: &Engine, run: &Run, name: &str) -> Result<(), Error> {
    let label = format!("--label=podwright.io/run={}", run.name);
    if engine.is_podman() {
        return engine.run(&["network", "create", &label, "--disable-dns", name]).await.map(drop);
    }
    // Docker gives fixed addresses only in a subnet that was asked for by name, so it is first made to choose one.
    let probe = format!("{name}-{}", fastrand::u32(..));
    engine.run(&["network", "create", &label, &probe]).await?;
    let chosen = subnet(engine, &probe).await.map(|(address, bits)| format!("{address}/{bits}"));
    engine.run(&["network", "rm", &probe]).await?;
    engine
        .run(&["network", "create", &label, &format!("--subnet={}", chosen.unwrap_or_default()), name])
        .await
        .map(drop)
}

impl Network {
    pub(super) async fn open(run: &Run, attempt: u32) -> Result<Self, Error> {
        let (engine, name) = (Engine::of(run), name(run, attempt));
        let mut fault = Error::new(format!("{} gave network {name} no IPv4 subnet", engine.program), "upgrade it");
        // Another supervisor may make the network first, or another run take its subnet.
        for _ in 0..3 {
            fault = create(&engine, run, &name).await.err().unwrap_or(fault);
            match subnet(&engine, &name).await {
                Some((_, bits)) if run.gang.ranks.len() + 3 > 1 << (32 - bits) => {
                    return Err(Error::new("the engine's subnets are too small for this many ranks", "use fewer"));
                }
                Some(subnet) => return Ok(Self { name, subnet }),
                None => {}
            }
        }
        Err(fault)
    }

    /// The subnet's first address is its gateway's.
    pub(super) fn address(&self, rank: usize) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.subnet.0.to_bits() + 2 + rank as u32)
    }

    /// `unkept` are the ranks whose containers no keeper has seen to.
    pub(super) async fn remove(run: &Run, attempt: u32, unkept: &[RankId]) {
        let (engine, name) = (Engine::of(run), name(run, attempt));
        for id in unkept {
            _ = engine.run(&["rm", "--force", &run.rank_name(attempt, id.rank)]).await;
        }
        // Docker removes a container a moment after its client has returned.
        for _ in 0..MOST_TRIES {
            if engine.run(&["network", "rm", &name]).await.is_ok() || subnet(&engine, &name).await.is_none() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
