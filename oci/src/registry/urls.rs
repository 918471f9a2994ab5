//! The URLs of a registry, and the rule that none of them gives up TLS.

use url::Url;

use super::Remote;
use super::connection::authority;
use crate::error::Error;
use crate::reference::DOCKER_HUB;

impl Remote {
    pub(super) fn root_with_scheme(&self, scheme: &str) -> Result<Url, Error> {
        let host = if self.repository().host == DOCKER_HUB { "registry-1.docker.io" } else { &self.repository().host };
        Url::parse(&format!("{scheme}://{host}/"))
            .map_err(|error| Error::new(format!("{host}: {error}"), "check the name"))
    }

    /// Until the registry has answered, plain HTTP is assumed where it is allowed.
    pub(super) fn root(&self) -> Result<Url, Error> {
        if let Some(root) = self.session.root.get() {
            return Ok(root.clone());
        }
        let plain = self.root_with_scheme("http")?;
        if self.client.settings.allows_plain_http(&plain) { Ok(plain) } else { self.root_with_scheme("https") }
    }

    /// A path below the repository.
    pub(super) fn url(&self, root: &Url, path: &str) -> Result<Url, Error> {
        self.follow(root, &format!("v2/{}/{path}", self.repository().path))
    }

    /// Where a `Location` or a realm leads.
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
}
