//! Blob uploads: mounted, whole or in chunks. A blob exists only once its bytes match its digest.

use crate::auth;
use crate::message::{Answer, Call, Reply, require};
use crate::state::{State, digest_of};

pub(crate) fn open(state: &mut State, call: &Call, repo: &str) -> Answer {
    if let Some(digest) = call.parameter("mount") {
        let from = call.parameter("from").ok_or_else(|| Reply::error(400, "UNSUPPORTED", "a mount needs `from`"))?;
        match (state.quirks.mount_status, state.blob(&from, &digest)) {
            (None, Some(bytes)) if auth::may_pull(state, call, &from) => {
                let bytes = bytes.clone();
                return Ok(created(repo, &state.add_blob(repo, bytes)));
            }
            (None | Some(202), _) => {}
            (Some(status), _) => return Err(Reply::error(status, "DENIED", "mounts are not allowed")),
        }
    } else if call.parameter("digest").is_some() {
        return finish(state, call, repo, call.body.to_vec());
    }
    state.uploads_opened += 1;
    let id = state.uploads_opened.to_string();
    state.uploads.insert((repo.to_owned(), id.clone()), Vec::new());
    Ok(progress(state, 202, repo, &id, 0))
}

pub(crate) fn resume(state: &mut State, call: &Call, repo: &str, id: &str) -> Answer {
    let key = (repo.to_owned(), id.to_owned());
    let has_state = call.parameter("_state").as_deref() == Some("upload-secret==");
    let held = state.uploads.get(&key).filter(|_| has_state).map(Vec::len);
    let held =
        held.ok_or_else(|| Reply::error(404, "BLOB_UPLOAD_UNKNOWN", "no such upload, or its query was dropped"))?;
    if let Some(range) = call.header("content-range") {
        let expected = format!("{held}-{}", (held + call.body.len()).saturating_sub(1));
        require(range == expected, 416, "BLOB_UPLOAD_INVALID", "the chunk is out of order")?;
    }
    match call.method() {
        "GET" => Ok(progress(state, 204, repo, id, held)),
        "PATCH" => {
            require(!state.quirks.refuses_chunks, 405, "UNSUPPORTED", "chunked uploads are not supported")?;
            require(
                state.quirks.chunk_limit.is_none_or(|limit| call.body.len() <= limit),
                416,
                "SIZE_INVALID",
                "the chunk is too large",
            )?;
            state.uploads.entry(key).or_default().extend_from_slice(&call.body);
            Ok(progress(state, 202, repo, id, held + call.body.len()))
        }
        "PUT" => {
            require(call.header("transfer-encoding").is_none(), 411, "SIZE_INVALID", "the closing PUT needs a length")?;
            let mut bytes = state.uploads.remove(&key).unwrap_or_default();
            bytes.extend_from_slice(&call.body);
            finish(state, call, repo, bytes)
        }
        "DELETE" => {
            state.uploads.remove(&key);
            Ok(Reply::new(204))
        }
        _ => Err(Reply::error(405, "UNSUPPORTED", "the operation is unsupported")),
    }
}

fn finish(state: &mut State, call: &Call, repo: &str, bytes: Vec<u8>) -> Answer {
    require(
        call.parameter("digest") == Some(digest_of(&bytes)),
        400,
        "DIGEST_INVALID",
        "the digest does not match the content",
    )?;
    Ok(created(repo, &state.add_blob(repo, bytes.into())))
}

fn created(repo: &str, digest: &str) -> Reply {
    Reply::new(201).header("location", format!("/v2/{repo}/blobs/{digest}")).header("docker-content-digest", digest)
}

fn progress(state: &State, status: u16, repo: &str, id: &str, held: usize) -> Reply {
    let folder = match state.storage() {
        Some(origin) => format!("{origin}/storage/v2/{repo}/blobs/uploads/"),
        None if state.quirks.relative_locations => String::new(),
        None if state.quirks.absolute_locations => format!("http://{}/v2/{repo}/blobs/uploads/", state.address),
        None => format!("/v2/{repo}/blobs/uploads/"),
    };
    let reply = Reply::new(status).header("location", format!("{folder}{id}?_state=upload-secret%3D%3D"));
    reply.header("range", format!("0-{}", held.saturating_sub(1))).header("docker-upload-uuid", id)
}
