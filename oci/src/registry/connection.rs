//! HTTP clients: which certificates a host is checked against, and where plain HTTP is allowed.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use parking_lot::Mutex;
use url::{Host, Url};

use super::Settings;
use super::dns::Resolver;
use crate::error::Error;

/// One client for each origin, made when first needed: loading the system's certificates is slow.
#[derive(Default)]
pub(super) struct Connections(Mutex<HashMap<url::Origin, reqwest::Client>>);

/// `host[:port]`, as registries are named.
pub(super) fn authority(url: &Url) -> &str {
    &url[url::Position::BeforeHost..url::Position::AfterPort]
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

impl Settings {
    pub(super) fn allows_plain_http(&self, url: &Url) -> bool {
        is_loopback(url) || self.plain_http_hosts.iter().any(|host| host == authority(url))
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn path(&self, variable: &str, below: &str) -> Option<PathBuf> {
        self.variable(variable).map(|folder| PathBuf::from(folder).join(below))
    }

    pub(super) fn config_home(&self, below: &str) -> Option<PathBuf> {
        self.path("XDG_CONFIG_HOME", below).or_else(|| Some(self.path("HOME", ".config")?.join(below)))
    }

    fn extra_certificates(&self, url: &Url) -> Result<Vec<reqwest::Certificate>, Error> {
        let folders = [
            Some(PathBuf::from("/etc/docker/certs.d")),
            Some(PathBuf::from("/etc/containers/certs.d")),
            self.config_home("containers/certs.d"),
            self.path("HOME", ".docker/certs.d"),
        ];
        let mut files = Vec::new();
        for folder in folders.into_iter().flatten() {
            let Ok(entries) = fs::read_dir(folder.join(authority(url))) else { continue };
            for path in entries.flatten().map(|entry| entry.path()) {
                if path.extension().is_some_and(|extension| extension == "crt") {
                    files.push(path);
                }
            }
        }
        files.extend(self.variable("PODWRIGHT_CA_FILE").map(PathBuf::from));

        let mut certificates = Vec::new();
        for path in files {
            let pem = fs::read(&path).map_err(Error::io("read", &path))?;
            let found = reqwest::Certificate::from_pem_bundle(&pem).unwrap_or_default();
            if found.is_empty() {
                return Err(Error::new(format!("{} holds no certificate", path.display()), "give it in PEM form"));
            }
            certificates.extend(found);
        }
        Ok(certificates)
    }

    fn proxy(&self, url: &Url) -> Result<Option<reqwest::Proxy>, Error> {
        if is_loopback(url) {
            return Ok(None);
        }
        let either_case =
            |name: &str| self.variable(&name.to_lowercase()).or_else(|| self.variable(&name.to_uppercase()));
        let address = either_case(&format!("{}_proxy", url.scheme())).or_else(|| either_case("all_proxy"));
        let Some(address) = address else { return Ok(None) };
        // The address may hold a password, so it is not shown.
        let proxy = reqwest::Proxy::all(address)
            .map_err(|_| Error::new("the proxy's address is not a URL", "check HTTPS_PROXY"))?;
        Ok(Some(proxy.no_proxy(either_case("no_proxy").and_then(reqwest::NoProxy::from_string))))
    }
}

impl Connections {
    pub(super) fn client(&self, settings: &Settings, url: &Url) -> Result<reqwest::Client, Error> {
        let mut clients = self.0.lock();
        if let Some(client) = clients.get(&url.origin()) {
            return Ok(client.clone());
        }
        #[allow(deprecated, reason = "ring is what the Kubernetes client uses, and it builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("podwright/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .dns_resolver(Resolver::default())
            .no_proxy();
        if let Some(proxy) = settings.proxy(url)? {
            builder = builder.proxy(proxy);
        }
        builder = match url.scheme() {
            "https" => builder.tls_certs_merge(settings.extra_certificates(url)?),
            _ => builder.tls_certs_only([]),
        };
        let hint = "install the system's CA certificates, or set SSL_CERT_FILE";
        let client =
            builder.build().map_err(|error| Error::new(format!("cannot set up TLS: {}", root_cause(&error)), hint))?;
        clients.insert(url.origin(), client.clone());
        Ok(client)
    }
}

/// The innermost error says what happened. The outer ones hold the URL, whose query may be a secret.
pub(super) fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    causes.last().map_or_else(|| "the connection failed".to_owned(), ToString::to_string)
}

/// The TLS error among the causes, if there is one.
pub(super) fn tls_error(error: &reqwest::Error) -> Option<&rustls::Error> {
    let mut cause: &(dyn std::error::Error + 'static) = error;
    loop {
        if let Some(tls) = cause.downcast_ref() {
            return Some(tls);
        }
        // The `source` of an I/O error skips the error that it wraps.
        cause = match cause.downcast_ref::<std::io::Error>() {
            Some(io) => io.get_ref()?,
            None => cause.source()?,
        };
    }
}
