//! One request, from finding the scheme through logins and redirects to its reply.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::header::{self, HeaderName, HeaderValue};
use reqwest::{Method, StatusCode};
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::connection::authority;
use super::reply::{Reply, broken, stalled};
use super::{BlobStream, Remote};
use crate::error::{Error, Retry};
use crate::reference::DOCKER_HUB;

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

impl Remote {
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
        let state = || watch.lock().clone();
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
                    *watch.lock() = (Instant::now() + patience + checking, chunk.clone().err());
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
