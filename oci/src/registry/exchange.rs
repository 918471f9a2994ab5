//! One HTTP request with its redirects, and with a limit on the time that it may go without progress.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::Method;
use reqwest::header::{self, HeaderName, HeaderValue};
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::Remote;
use super::connection::authority;
use super::reply::{Reply, connection_error, timed_out};
use super::stream::BlobStream;
use crate::error::Error;

const MOST_REDIRECTS: usize = 8;
/// After an upload's last byte, a registry may read the whole blob again. It is given time for this rate.
const CHECKED_BYTES_PER_SECOND: u64 = 16 << 20;

pub(super) type OpenStream<'a> = &'a (dyn Fn() -> BoxFuture<'a, Result<BlobStream, Error>> + Sync);

pub(super) enum Body<'a> {
    None,
    Bytes(Bytes),
    /// Opened again for each try.
    Stream {
        size: u64,
        open: OpenStream<'a>,
    },
}

pub(super) struct Request<'a> {
    pub method: Method,
    pub headers: Vec<(HeaderName, String)>,
    body: Body<'a>,
    /// The other repository that a mount reads.
    pub mount_source: Option<&'a str>,
    /// The body or the reply holds a credential.
    pub is_secret: bool,
}

impl<'a> Request<'a> {
    pub(super) fn new(method: Method) -> Self {
        Self { method, headers: Vec::new(), body: Body::None, mount_source: None, is_secret: false }
    }

    pub(super) fn with(mut self, body: Body<'a>, content_type: &str) -> Self {
        self.headers.push((header::CONTENT_TYPE, content_type.to_owned()));
        Self { body, ..self }
    }
}

/// An upload may take hours, so each chunk that is sent moves the deadline.
struct Progress {
    deadline: Instant,
    /// If the body's source fails, that is the cause, and not the registry.
    source_error: Option<Error>,
}

impl Remote {
    /// Follows redirects. Credentials go only to the origin that they were meant for.
    pub(super) async fn exchange(
        &self,
        request: &Request<'_>,
        first: Url,
        authorization: Option<HeaderValue>,
    ) -> Result<Reply, Error> {
        let refuse = |fault: &str| Error::new(format!("{} {fault}", authority(&first)), "check the registry's proxy");
        let mut url = first.clone();
        for _ in 0..=MOST_REDIRECTS {
            let is_same_origin = url.origin() == first.origin();
            if !is_same_origin && request.is_secret && request.method == Method::POST {
                return Err(refuse("redirects a login to another host"));
            }
            let sent = if is_same_origin { authorization.clone() } else { None };
            let reply = Box::pin(self.transmit(request, &url, sent)).await?;
            match reply.header("location") {
                Some(location) if reply.status().is_redirection() => url = self.follow(&url, location)?,
                _ => return Ok(reply),
            }
        }
        Err(refuse("redirects too often"))
    }

    async fn transmit(
        &self,
        request: &Request<'_>,
        url: &Url,
        authorization: Option<HeaderValue>,
    ) -> Result<Reply, Error> {
        let settings = &self.client.settings;
        let label = format!("{} {}://{}{}", request.method, url.scheme(), authority(url), url.path());
        let mut builder = self.client.connections.client(settings, url)?.request(request.method.clone(), url.clone());
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        if let Some(authorization) = &authorization {
            builder = builder.header(header::AUTHORIZATION, authorization);
        }
        let progress = Arc::new(Mutex::new(Progress { deadline: Instant::now(), source_error: None }));
        builder = match &request.body {
            Body::None if request.method == Method::POST => builder.header(header::CONTENT_LENGTH, 0),
            Body::None => builder,
            Body::Bytes(bytes) => builder.body(bytes.clone()),
            Body::Stream { size, open } => {
                let body = watched_body(open().await?, *size, settings.timeout, Arc::clone(&progress));
                builder.header(header::CONTENT_LENGTH, *size).body(body)
            }
        };

        let started = Instant::now();
        progress.lock().deadline = started + settings.timeout;
        let mut sending = std::pin::pin!(builder.send());
        let result = loop {
            let deadline = progress.lock().deadline;
            if deadline <= Instant::now() {
                return Err(timed_out(&label, settings.timeout));
            }
            tokio::select! {
                biased;
                result = &mut sending => break result,
                () = sleep_until(deadline) => {}
            }
        };
        let response = result.map_err(|error| {
            progress.lock().source_error.take().unwrap_or_else(|| connection_error(&label, url, &error))
        })?;
        (settings.trace)(format!("{label}: {} in {:.0?}", response.status().as_u16(), started.elapsed()));
        Ok(Reply { remote: self.clone(), response, label, authorization, is_secret: request.is_secret })
    }
}

fn watched_body(stream: BlobStream, size: u64, timeout: Duration, progress: Arc<Mutex<Progress>>) -> reqwest::Body {
    let mut sent = 0;
    let watched = stream.inspect(move |chunk| {
        let mut progress = progress.lock();
        progress.deadline = Instant::now() + timeout;
        match chunk {
            Ok(chunk) => sent += chunk.len() as u64,
            Err(error) => progress.source_error = Some(error.clone()),
        }
        if sent >= size {
            progress.deadline += Duration::from_secs(size / CHECKED_BYTES_PER_SECOND);
        }
    });
    reqwest::Body::wrap_stream(watched.map_err(std::io::Error::other))
}
