//! One request, from finding the scheme through logins and redirects to a typed error; and the rule for trying again.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use reqwest::header::{self, HeaderName, HeaderValue};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use url::Url;

use super::connection::{authority, root_cause};
use super::{BlobStream, Remote};
use crate::error::{Error, Retry, excerpt};
use crate::reference::DOCKER_HUB;

const MOST_TRIES: u32 = 15;
const MOST_BRIEF_TRIES: u32 = 4;
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);
/// The most that a registry may ask one request to wait, in all.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const MOST_REDIRECTS: usize = 8;

pub(super) type Open<'a> = &'a (dyn Fn() -> BoxFuture<'a, Result<BlobStream, Error>> + Sync);

pub(super) enum Payload<'a> {
    None,
    Bytes(Bytes),
    /// Opened again for each try.
    Stream(u64, Open<'a>),
}

pub(super) struct Request<'a> {
    method: Method,
    pub headers: Vec<(HeaderName, String)>,
    payload: Payload<'a>,
    /// The other repository that a mount reads.
    pub also_read: Option<&'a str>,
    /// The body or the reply holds a credential.
    pub is_secret: bool,
}

impl<'a> Request<'a> {
    pub(super) fn new(method: Method) -> Self {
        Self { method, headers: Vec::new(), payload: Payload::None, also_read: None, is_secret: false }
    }

    pub(super) fn with(mut self, payload: Payload<'a>, content_type: &str) -> Self {
        self.headers.push((header::CONTENT_TYPE, content_type.to_owned()));
        Self { payload, ..self }
    }
}

pub(super) struct Reply {
    remote: Remote,
    response: reqwest::Response,
    /// The method and the URL without its query.
    what: String,
    sent: Option<HeaderValue>,
    is_secret: bool,
}

/// Counts the tries of one operation.
#[derive(Default)]
pub(super) struct Tries {
    all: u32,
    brief: u32,
    waited: Duration,
}

impl Tries {
    /// Waits before the next try, or gives the error back if there is to be none.
    pub(super) async fn wait(&mut self, remote: &Remote, mut error: Error) -> Result<(), Error> {
        self.all += 1;
        self.brief += u32::from(error.retry == Retry::Briefly);
        let backoff =
            (Duration::from_millis(12) * (1 << self.all)).min(LONGEST_BACKOFF).mul_f64(0.75 + fastrand::f64() / 2.0);
        let pause = match error.retry {
            Retry::Never => return Err(error),
            Retry::After(asked) => asked.max(backoff),
            Retry::Briefly => backoff * 4,
            Retry::Patiently => backoff,
        };
        self.waited = self.waited.saturating_add(pause);
        if self.all == MOST_TRIES || self.brief == MOST_BRIEF_TRIES || self.waited > LONGEST_WAIT {
            error.message += &format!(" (tries: {})", self.all);
            return Err(error.retry(Retry::Never));
        }
        (remote.client.settings.trace)(format!("{error}; trying again in {pause:.1?}"));
        sleep(pause).await;
        Ok(())
    }
}

impl Remote {
    pub(super) async fn retrying<T, F: Future<Output = Result<T, Error>>>(
        &self,
        operation: impl Fn() -> F,
    ) -> Result<T, Error> {
        let mut tries = Tries::default();
        loop {
            // Nested whole, these futures overflow a thread's stack, so each level is boxed.
            match Box::pin(operation()).await {
                Ok(value) => return Ok(value),
                Err(error) => tries.wait(self, error).await?,
            }
        }
    }

    fn root_on(&self, scheme: &str) -> Result<Url, Error> {
        let host = if self.repository().host == DOCKER_HUB { "registry-1.docker.io" } else { &self.repository().host };
        Url::parse(&format!("{scheme}://{host}/"))
            .map_err(|error| Error::new(format!("{host}: {error}"), "check the name"))
    }

    pub(super) fn root(&self) -> Result<Url, Error> {
        if let Some(root) = self.session.root.get() {
            return Ok(root.clone());
        }
        let plain = self.root_on("http")?;
        if self.client.settings.allows_plain_http(&plain) { Ok(plain) } else { self.root_on("https") }
    }

    /// Where a `Location` or a realm leads, unless that would give up TLS.
    pub(super) fn follow(&self, from: &Url, location: &str) -> Result<Url, Error> {
        let refuse = |what: &str, hint: &str| Error::new(format!("{} pointed to {what}", authority(from)), hint);
        let mut url = from.join(location).map_err(|_| refuse("an invalid URL", "check the registry's proxy"))?;
        // Nexus and others behind a proxy name themselves with http://.
        if from.scheme() == "https" && url.scheme() == "http" && authority(&url) == authority(from) {
            _ = url.set_scheme("https");
        }
        match url.scheme() {
            "https" => Ok(url),
            "http" if from.scheme() == "http" && self.client.settings.allows_plain_http(&url) => Ok(url),
            _ => Err(refuse(&format!("{} without TLS", authority(&url)), "fix the registry's external URL")),
        }
    }

    /// Sends to a path below the repository.
    pub(super) async fn send(&self, request: &Request<'_>, path: &str) -> Result<Reply, Error> {
        let at = |root: &Url| self.follow(root, &format!("v2/{}/{path}", self.repository().path));
        let mut root = self.root()?;
        if self.session.root.get().is_none() && root.scheme() == "http" {
            // A local registry may speak TLS all the same, and then answers 400 or nothing. This try carries no login.
            let plain = self.exchange(request, at(&root)?, None).await;
            if plain
                .as_ref()
                .map_or_else(|error| error.retry == Retry::Patiently, |reply| reply.status() == StatusCode::BAD_REQUEST)
            {
                let secure = self.root_on("https")?;
                match self.exchange(&Request::new(Method::HEAD), self.follow(&secure, "v2/")?, None).await {
                    Ok(_) => root = secure,
                    Err(error) if error.retry == Retry::Never => return Err(error),
                    Err(_) => return plain,
                }
            } else {
                let reply = plain?;
                _ = self.session.root.set(root.clone());
                if reply.status() != StatusCode::UNAUTHORIZED {
                    return Ok(reply);
                }
                self.session.challenged(reply.response.headers(), None).await;
            }
        }
        Box::pin(self.send_to(request, at(self.session.root.get_or_init(|| root))?)).await
    }

    /// Logs in if the registry asks, and again if the token has expired.
    pub(super) async fn send_to(&self, request: &Request<'_>, url: Url) -> Result<Reply, Error> {
        let origin = self.root()?.origin();
        let (mut rounds, mut refused) = (0, None::<Reply>);
        loop {
            // A shared token may expire while a request waits its turn, so the last word rests on a new one.
            let authorization = Box::pin(self.authorization(request.also_read, rounds >= 2));
            let sent = if url.origin() == origin { authorization.await? } else { None };
            // Repeating a wrong password could lock the account.
            if let Some(refused) = refused.filter(|refused| refused.sent == sent) {
                return Ok(refused);
            }
            let reply = self.exchange(request, url.clone(), sent.clone()).await?;
            rounds += 1;
            if reply.status() != StatusCode::UNAUTHORIZED || reply.response.url().origin() != origin || rounds == 3 {
                return Ok(reply);
            }
            self.session.challenged(reply.response.headers(), sent.as_ref()).await;
            refused = Some(reply);
        }
    }

    /// Follows redirects. Credentials go only to the origin that they were meant for.
    pub(super) async fn exchange(
        &self,
        request: &Request<'_>,
        first: Url,
        authorization: Option<HeaderValue>,
    ) -> Result<Reply, Error> {
        let mut url = first.clone();
        for _ in 0..=MOST_REDIRECTS {
            let stays = url.origin() == first.origin();
            if !stays && request.is_secret && request.method == Method::POST {
                break;
            }
            let reply = Box::pin(self.transmit(request, &url, authorization.clone().filter(|_| stays))).await?;
            match reply.header("location").filter(|_| reply.status().is_redirection()) {
                Some(location) => url = self.follow(&url, location)?,
                None => return Ok(reply),
            }
        }
        Err(Error::new(
            format!("{} redirects too often, or a login to another host", authority(&first)),
            "check the registry's proxy",
        ))
    }

    async fn transmit(&self, request: &Request<'_>, url: &Url, sent: Option<HeaderValue>) -> Result<Reply, Error> {
        let settings = &self.client.settings;
        let what = format!("{} {}://{}{}", request.method, url.scheme(), authority(url), url.path());
        let mut builder = self.client.connections.client(settings, url)?.request(request.method.clone(), url.clone());
        builder = request.headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        builder = sent.iter().fold(builder, |builder, sent| builder.header(header::AUTHORIZATION, sent));

        // An upload may take hours, so it is the time without progress that is limited.
        let watch = Arc::new(Mutex::new((Instant::now() + settings.timeout, None::<Error>)));
        let state = || watch.lock().unwrap_or_else(|poison| poison.into_inner()).clone();
        builder = match &request.payload {
            Payload::None if request.method == Method::POST => builder.header(header::CONTENT_LENGTH, 0),
            Payload::None => builder,
            Payload::Bytes(bytes) => builder.body(bytes.clone()),
            Payload::Stream(size, open) => {
                let (watch, patience, size, mut left) = (Arc::clone(&watch), settings.timeout, *size, *size);
                let mut note = move |chunk: &Result<Bytes, Error>| {
                    left = left.saturating_sub(chunk.as_ref().map_or(0, |chunk| chunk.len() as u64));
                    // After the last byte, a registry may read the whole blob again.
                    let checking = Duration::from_secs(if left == 0 { size >> 24 } else { 0 });
                    *watch.lock().unwrap_or_else(|poison| poison.into_inner()) =
                        (Instant::now() + patience + checking, chunk.clone().err());
                };
                let body = open().await?;
                note(&Ok(Bytes::new()));
                let body = body.inspect(note).map_err(std::io::Error::other);
                builder.header(header::CONTENT_LENGTH, size).body(reqwest::Body::wrap_stream(body))
            }
        };
        let started = Instant::now();
        let mut sending = std::pin::pin!(builder.send());
        let result = loop {
            tokio::select! {
                result = &mut sending => break result,
                () = sleep_until(state().0) => if state().0 <= Instant::now() { return Err(stalled(&what, settings.timeout)) },
            }
        };
        // If the body's source failed, the source is to blame and not the registry.
        let response = result.map_err(|error| state().1.unwrap_or_else(|| broken(&what, url, &error)))?;
        (settings.trace)(format!("{what}: {} in {:.0?}", response.status().as_u16(), started.elapsed()));
        Ok(Reply { remote: self.clone(), response, what, sent, is_secret: request.is_secret })
    }
}

fn stalled(what: &str, after: Duration) -> Error {
    let hint = "check the network; PODWRIGHT_REGISTRY_TIMEOUT allows longer";
    Error::new(format!("{what}: timed out after {after:?} without progress"), hint).retry(Retry::Briefly)
}

fn broken(what: &str, url: &Url, error: &reqwest::Error) -> Error {
    let (cause, host) = (root_cause(error), authority(url));
    let (hint, retry) = if cause.contains("certificate") {
        (
            format!("to trust its CA, name it in PODWRIGHT_CA_FILE or put it in ~/.config/containers/certs.d/{host}/"),
            Retry::Never,
        )
    } else if cause.contains("corrupt message") {
        (format!("if it speaks only plain HTTP, set PODWRIGHT_INSECURE_REGISTRIES={host}"), Retry::Briefly)
    } else {
        (
            format!("check that {host} is up and can be reached"),
            if error.is_connect() { Retry::Briefly } else { Retry::Patiently },
        )
    };
    Error::new(format!("{what}: {cause}"), hint).retry(retry)
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub(super) fn location(&self) -> Result<Url, Error> {
        let missing = || Error::new(format!("{}: the reply has no Location", self.what), "check the registry's proxy");
        self.remote.follow(self.response.url(), self.header("location").ok_or_else(missing)?)
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let patience = self.remote.client.settings.timeout;
        let chunk = timeout(patience, self.response.chunk()).await.map_err(|_| stalled(&self.what, patience))?;
        chunk.map_err(|error| broken(&self.what, self.response.url(), &error))
    }

    pub(super) async fn bytes(mut self, limit: u64) -> Result<Vec<u8>, Error> {
        // Also bounds a reply that trickles.
        let (what, patience) = (self.what.clone(), self.remote.client.settings.timeout * 5);
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = self.chunk().await? {
                if (bytes.len() + chunk.len()) as u64 > limit {
                    let message = format!("{what}: the reply passes the limit of {} MiB", limit >> 20);
                    return Err(Error::new(message, "check that this is a container registry"));
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        };
        timeout(patience, read).await.unwrap_or_else(|_| Err(stalled(&what, patience)))
    }

    pub(super) async fn into_error(self) -> Error {
        let (status, what, remote, sent) = (self.status(), self.what.clone(), self.remote.clone(), self.sent.clone());
        let asked = self.header("retry-after").and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
        let body = if self.is_secret { Vec::new() } else { Box::pin(self.bytes(1 << 20)).await.unwrap_or_default() };
        // A proxy's HTML says nothing that the status does not.
        let fault = serde_json::from_slice::<Value>(&body)
            .unwrap_or_default()
            .pointer("/errors/0")
            .cloned()
            .unwrap_or_default();
        let [code, text] = ["code", "message"]
            .map(|key| excerpt(&remote.session.redact(fault[key].as_str().unwrap_or(""), sent.as_ref())));
        let detail = if code.is_empty() { status.to_string() } else { format!("{status}, {code}: {text}") };
        let (hint, retry) = match (status.as_u16(), code.as_str()) {
            (401 | 403, _) => return remote.session.refusal(&detail),
            (429, _) => (
                "the registry is limiting requests: log in, or try later",
                asked.map_or(Retry::Patiently, Retry::After),
            ),
            (408 | 499 | 500 | 502..=504 | 522, _) => {
                ("the registry is in trouble: try later", asked.map_or(Retry::Patiently, Retry::After))
            }
            (_, "BLOB_UPLOAD_UNKNOWN" | "BLOB_UPLOAD_INVALID" | "DIGEST_INVALID") | (416, _) => {
                ("try again", Retry::Briefly)
            }
            (_, "NAME_UNKNOWN") => {
                ("check the name; some registries, such as ECR, need the repository created first", Retry::Never)
            }
            (413, _) => ("the registry or its proxy limits the size of uploads", Retry::Never),
            _ => ("check the name and the registry's settings", Retry::Never),
        };
        let wait = asked.map(|asked| format!("; it asks to wait {}s", asked.as_secs())).unwrap_or_default();
        Error::new(format!("{what}: {detail}{wait}"), hint).retry(retry)
    }
}
