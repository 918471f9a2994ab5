//! What goes wrong between a client and a registry.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use futures::{StreamExt, stream};

use crate::message::{Call, Reply};

#[derive(Debug, Clone)]
pub enum Fault {
    /// With a page of HTML, as a proxy sends.
    Status(u16),
    /// 429, with this `Retry-After`.
    RetryAfter(String),
    /// This status and body.
    Reply(u16, String),
    /// 307 to this URL.
    Redirect(String),
    /// The connection closes before the request has any effect.
    Reset,
    /// The request has its effect, and then the connection closes.
    LostReply,
    ResetMidBody,
    Stall,
    StallMidBody,
    /// The right length and headers.
    WrongBytes,
    /// This status, and a body with no length and no end.
    Endless(u16),
}

#[derive(Default)]
pub(crate) struct Faults {
    planned: Vec<Planned>,
    pub(crate) random: Option<(f64, fastrand::Rng)>,
}

struct Planned {
    method: String,
    part: String,
    times: usize,
    fault: Fault,
}

impl Faults {
    pub(crate) fn add(&mut self, pattern: &str, times: usize, fault: Fault) {
        let (method, part) = pattern.split_once(' ').unwrap_or((pattern, ""));
        self.planned.push(Planned { method: method.to_owned(), part: part.to_owned(), times, fault });
    }

    pub(crate) fn next(&mut self, call: &Call) -> Option<Fault> {
        let mut matching = self.planned.iter_mut().filter(|plan| ["*", call.method()].contains(&plan.method.as_str()));
        if let Some(plan) = matching.find(|plan| plan.times > 0 && call.path().contains(&plan.part)) {
            plan.times -= 1;
            return Some(plan.fault.clone());
        }
        let (share, random) = self.random.as_mut()?;
        if random.f64() >= *share {
            return None;
        }
        Some(match random.u8(..8) {
            0 => Fault::Reset,
            1 => Fault::LostReply,
            2 => Fault::ResetMidBody,
            3 => Fault::RetryAfter("0".to_owned()),
            4 => Fault::Status(500),
            5 => Fault::Status(502),
            6 => Fault::Status(503),
            _ => Fault::Status(504),
        })
    }
}

impl Fault {
    /// The reply, for a fault that keeps the request from the registry.
    pub(crate) fn replacement(&self) -> Option<Reply> {
        Some(match self {
            Self::Status(status) => {
                Reply::new(*status).body("text/html", format!("<html><body><h1>Error {status}</h1></body></html>"))
            }
            Self::RetryAfter(wait) => Reply::error(429, "TOOMANYREQUESTS", "slow down").header("retry-after", wait),
            Self::Reply(status, body) => Reply::new(*status).body("application/json", body.clone()),
            Self::Redirect(url) => Reply::new(307).header("location", url),
            Self::Endless(status) => Reply::new(*status),
            Self::Reset | Self::Stall => Reply::new(500),
            Self::LostReply | Self::ResetMidBody | Self::StallMidBody | Self::WrongBytes => return None,
        })
    }
}

pub(crate) async fn deliver(reply: Reply, fault: Option<Fault>) -> Response {
    let mut response = Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    if !matches!(fault, Some(Fault::Endless(_))) {
        response = response.header("content-length", reply.body.len());
    }
    let first_half = stream::iter([io::Result::Ok(reply.body.slice(..reply.body.len() / 2))]);
    let body = match fault {
        Some(Fault::Stall) => std::future::pending().await,
        // Unwinding ends the connection's task, and so the connection, without a panic's message.
        Some(Fault::Reset | Fault::LostReply) => std::panic::resume_unwind(Box::new(())),
        Some(Fault::StallMidBody) => Body::from_stream(first_half.chain(stream::pending())),
        Some(Fault::ResetMidBody) => Body::from_stream(first_half.chain(stream::once(async {
            // Lets the first half leave.
            tokio::time::sleep(Duration::from_millis(20)).await;
            Err(io::ErrorKind::ConnectionReset.into())
        }))),
        Some(Fault::Endless(_)) => {
            Body::from_stream(stream::repeat(Bytes::from(vec![b' '; 1 << 16])).map(io::Result::Ok))
        }
        Some(Fault::WrongBytes) => {
            let mut bytes = reply.body.to_vec();
            // A change of case keeps JSON valid, so only the digest can tell.
            if let Some(letter) = bytes.iter_mut().rfind(|byte| byte.is_ascii_alphabetic()) {
                *letter ^= 0x20;
            }
            Body::from(bytes)
        }
        _ => Body::from(reply.body),
    };
    response.body(body).expect("a valid status and headers")
}
