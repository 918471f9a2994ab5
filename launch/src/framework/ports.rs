//! Finds the ports on which a job's own settings expect rank 0, for backends that forward only those that they are told.

use std::collections::BTreeSet;

use podwright_spec::{Template, Variable};

use super::LEADER_PORT;
use crate::plan::Gang;

/// What stands before such a port, in a command or in `NAME=value`. Forwarding one too many does no harm.
const MARKERS: [&str; 9] = [
    "MASTER_PORT",
    "COORDINATOR_PORT",
    "--master_port",
    "--master-port",
    "--main_process_port",
    "MASTER_ADDR:",
    "MASTER_ADDR}:",
    "PODWRIGHT_LEADER:",
    "PODWRIGHT_LEADER}:",
];

/// Without `LEADER_PORT`.
pub(crate) fn own_leader_ports(gang: &Gang) -> BTreeSet<u16> {
    let mut ports = BTreeSet::new();
    for shape in &gang.shapes {
        let words: Vec<String> = shape.settings.command.iter().flatten().map(as_text).collect();
        ports.extend(ports_in(&words.join(" ")));
        for (name, value) in &shape.settings.env {
            ports.extend(ports_in(&format!("{name}={}", as_text(value))));
        }
    }
    ports.retain(|port| ![0, LEADER_PORT].contains(port));
    ports
}

fn as_text(template: &Template) -> String {
    template.fill(|variable| if *variable == Variable::Leader { "$PODWRIGHT_LEADER" } else { "$OTHER" }.to_owned())
}

fn ports_in(text: &str) -> Vec<u16> {
    let mut ports = Vec::new();
    for marker in MARKERS {
        for after in text.split(marker).skip(1) {
            let value = after.trim_start_matches(['=', ' ', '"', '\'']);
            let digits = value.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
            if let Ok(port) = digits.parse() {
                ports.push(port);
            }
        }
    }
    ports
}
