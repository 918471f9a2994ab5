//! The network of one attempt's containers.
//!
//! Each rank has a fixed address, which its peers find in their hosts files. An engine's DNS would pass the name of a
//! rank that has not started yet to the outside, which answers late or with a stranger's address.

use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::Value;

use super::engine::ContainerEngine;
use crate::error::Error;
use crate::record::Run;

const CREATE_TRIES: usize = 3;
const REMOVE_TRIES: usize = 20;
/// The network's own address, its gateway's and the broadcast address.
const RESERVED_ADDRESSES: usize = 3;

pub(super) struct Network {
    pub name: String,
    subnet: Subnet,
}

struct Subnet {
    address: Ipv4Addr,
    prefix_length: u32,
}

fn network_name(run: &Run, attempt: u32) -> String {
    run.object_name(attempt, "net")
}

/// `None` if there is no such network.
async fn find_subnet(engine: &ContainerEngine, name: &str) -> Option<Subnet> {
    const DOCKER_FIELD: &str = "/0/IPAM/Config/0/Subnet";
    const PODMAN_FIELD: &str = "/0/subnets/0/subnet";
    let listing: Value = serde_json::from_str(&engine.run(&["network", "inspect", name]).await.ok()?).ok()?;
    let text = [DOCKER_FIELD, PODMAN_FIELD].iter().find_map(|field| listing.pointer(field)?.as_str())?;
    let (address, prefix_length) = text.split_once('/')?;
    let prefix_length = prefix_length.parse().ok().filter(|length| (1..=30).contains(length))?;
    Some(Subnet { address: address.parse().ok()?, prefix_length })
}

async fn create(engine: &ContainerEngine, run: &Run, name: &str) -> Result<(), Error> {
    let label = format!("--label=podwright.io/run={}", run.name);
    if engine.is_podman() {
        engine.run(&["network", "create", &label, "--disable-dns", name]).await?;
        return Ok(());
    }
    // Docker gives fixed addresses only in a subnet that was asked for by name, so it is first made to choose one.
    let probe = format!("{name}-{}", fastrand::u32(..));
    engine.run(&["network", "create", &label, &probe]).await?;
    let chosen = find_subnet(engine, &probe).await.map(|subnet| format!("{}/{}", subnet.address, subnet.prefix_length));
    engine.run(&["network", "rm", &probe]).await?;
    engine.run(&["network", "create", &label, &format!("--subnet={}", chosen.unwrap_or_default()), name]).await?;
    Ok(())
}

impl Network {
    pub(super) async fn open(run: &Run, attempt: u32) -> Result<Self, Error> {
        let engine = ContainerEngine::of(run);
        let name = network_name(run, attempt);
        let mut last_error = Error::new(format!("{} gave network {name} no IPv4 subnet", engine.program), "upgrade it");
        // Another supervisor may make the network first, or another run take its subnet.
        for _ in 0..CREATE_TRIES {
            if let Err(error) = create(&engine, run, &name).await {
                last_error = error;
            }
            if let Some(subnet) = find_subnet(&engine, &name).await {
                if run.gang().ranks.len() + RESERVED_ADDRESSES > 1 << (32 - subnet.prefix_length) {
                    return Err(Error::new("the engine's subnets are too small for this many ranks", "use fewer"));
                }
                return Ok(Self { name, subnet });
            }
        }
        Err(last_error)
    }

    /// The subnet's first address is its gateway's.
    pub(super) fn address(&self, rank: usize) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.subnet.address.to_bits() + 2 + rank as u32)
    }

    pub(super) async fn remove(run: &Run, attempt: u32) {
        let engine = ContainerEngine::of(run);
        let name = network_name(run, attempt);
        // Docker removes a container a moment after its client has returned.
        for _ in 0..REMOVE_TRIES {
            if engine.run(&["network", "rm", &name]).await.is_ok() || find_subnet(&engine, &name).await.is_none() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
