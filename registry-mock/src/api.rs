//! Routes requests, and logs each before its reply leaves, so that a test never sees a reply that the log lacks.

use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::{self, Request};
use axum::response::Response;
use serde_json::json;

use crate::fault::{self, Fault};
use crate::message::{Answer, Call, Reply, require};
use crate::state::{Logged, State};
use crate::{auth, manifest, upload};

pub(crate) async fn serve(extract::State(state): extract::State<Arc<Mutex<State>>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        return fault::deliver(Reply::error(400, "SIZE_INVALID", "the body broke off"), None).await;
    };
    let (reply, fault) = answer(&mut state.lock().unwrap_or_else(PoisonError::into_inner), &Call { head, body });
    fault::deliver(reply, fault).await
}

fn answer(state: &mut State, call: &Call) -> (Reply, Option<Fault>) {
    let fault = state.faults.next(call);
    let mut reply = match fault.as_ref().and_then(Fault::replacement) {
        Some(reply) => reply,
        None => route(state, call).unwrap_or_else(|refusal| refusal),
    };
    if state.quirks.terse_replies && matches!(reply.status, 200 | 201) {
        reply.headers.retain(|(name, _)| !matches!(*name, "location" | "docker-content-digest"));
    }
    state.log.push(Logged {
        method: call.method().to_owned(),
        path: call.path().to_owned(),
        query: call.head.uri.query().unwrap_or_default().to_owned(),
        status: if matches!(fault, Some(Fault::Reset | Fault::Stall | Fault::LostReply)) { 0 } else { reply.status },
        bytes_in: call.body.len() as u64,
        bytes_out: if call.method() == "HEAD" { 0 } else { reply.body.len() as u64 },
        authorization: call.header("authorization").map(str::to_owned),
        range: call.header("range").map(str::to_owned),
    });
    (reply, fault)
}

fn route(state: &mut State, call: &Call) -> Answer {
    let unknown = || Reply::error(404, "UNSUPPORTED", "no such endpoint");
    if call.path() == "/token" {
        return auth::issue_token(state, call);
    }
    let is_storage = call.path().starts_with("/storage/");
    let path = call.path().trim_start_matches("/storage").strip_prefix("/v2/").ok_or_else(unknown)?;
    if path.is_empty() {
        auth::admit(state, call, None)?;
        return Ok(Reply::json(200, json!({})).header("docker-distribution-api-version", "registry/2.0"));
    }
    let (rest, last) = path.rsplit_once('/').ok_or_else(unknown)?;
    let kinds = ["/blobs/uploads", "/blobs", "/manifests", "/tags"];
    let (repo, kind) = kinds.into_iter().find_map(|kind| Some((rest.strip_suffix(kind)?, kind))).ok_or_else(unknown)?;
    require(is_repository(repo), 400, "NAME_INVALID", "invalid repository name")?;
    if is_storage {
        require(call.header("authorization").is_none(), 400, "InvalidArgument", "only one auth mechanism allowed")?;
    } else {
        auth::admit(state, call, Some(repo))?;
    }
    let exists = !state.quirks.repositories_must_exist || state.repositories.contains_key(repo);
    require(exists, 404, "NAME_UNKNOWN", "the repository does not exist in the registry")?;
    match (call.method(), kind) {
        ("POST", "/blobs/uploads") if last.is_empty() => upload::open(state, call, repo),
        (_, "/blobs/uploads") => upload::resume(state, call, repo, last),
        ("GET" | "HEAD", "/blobs") => {
            match state.storage().filter(|_| !is_storage && state.blob(repo, last).is_some()) {
                Some(origin) => Ok(Reply::new(307)
                    .header("location", format!("{origin}/storage{}?signature=signed-secret", call.path()))),
                None => blob(state, call, repo, last),
            }
        }
        ("GET" | "HEAD", "/manifests") => manifest::get(state, call, repo, last),
        ("PUT", "/manifests") => manifest::put(state, call, repo, last),
        ("GET", "/tags") if last == "list" => {
            let repository =
                state.repositories.get(repo).ok_or_else(|| Reply::error(404, "NAME_UNKNOWN", "no such repository"))?;
            Ok(Reply::json(200, json!({"name": repo, "tags": repository.tags.keys().collect::<Vec<_>>()})))
        }
        _ => Err(Reply::error(405, "UNSUPPORTED", "the operation is unsupported")),
    }
}

fn is_repository(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    name.len() <= 255
        && name.split('/').all(|part| {
            part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(is_separator)
        })
}

fn blob(state: &State, call: &Call, repo: &str, digest: &str) -> Answer {
    let bytes =
        state.blob(repo, digest).ok_or_else(|| Reply::error(404, "BLOB_UNKNOWN", "blob unknown to registry"))?;
    let reply = |status, bytes| {
        Reply::new(status).body("application/octet-stream", bytes).header("docker-content-digest", digest)
    };
    let Some(range) = call.header("range").filter(|_| !state.quirks.ignores_range) else {
        return Ok(reply(200, bytes.clone()));
    };
    let (first, last) =
        parse_range(range, bytes.len()).ok_or_else(|| Reply::error(416, "RANGE_INVALID", "invalid range"))?;
    Ok(reply(206, bytes.slice(first..=last)).header("content-range", format!("bytes {first}-{last}/{}", bytes.len())))
}

fn parse_range(header: &str, size: usize) -> Option<(usize, usize)> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    let last = if last.is_empty() { usize::MAX } else { last.parse().ok()? };
    Some((first.parse().ok()?, last.min(size.checked_sub(1)?))).filter(|(first, last)| first <= last)
}
