//! Chooses the proxy for an API server, by kubectl's rules.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::LoginError;

/// `proxy_url` is the kubeconfig's, which applies whatever the variables say.
pub(super) fn choose(
    server: &Uri,
    proxy_url: Option<&str>,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, LoginError> {
    if let Some(url) = proxy_url.filter(|url| !url.is_empty()) {
        return parse(url, server, "its `proxy-url`").map(Some);
    }
    let either_case = |name: &str| {
        [variable(name), variable(&name.to_lowercase())].into_iter().flatten().find(|value| !value.is_empty())
    };
    match either_case("HTTPS_PROXY") {
        Some(url) if !is_loopback(server) && !is_listed(server, &either_case("NO_PROXY").unwrap_or_default()) => {
            parse(&url, server, "HTTPS_PROXY").map(Some)
        }
        _ => Ok(None),
    }
}

fn parse(url: &str, server: &Uri, source: &str) -> Result<Intercept, LoginError> {
    let proxy = Matcher::builder().all(url).build().intercept(server);
    proxy
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")))
        .ok_or_else(|| LoginError(format!("{source} is not an http, https or socks5 URL")))
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn is_listed(server: &Uri, no_proxy: &str) -> bool {
    let port = format!(":{}", server.port_u16().unwrap_or(443));
    let mut hosts = Vec::new();
    for entry in no_proxy.split(',').map(str::trim) {
        if entry == "*" {
            return true;
        }
        // The matcher knows neither ports nor `*.`.
        hosts.push(entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches('*').trim_matches(['[', ']']));
    }
    Matcher::builder().all("any-proxy").no(hosts.join(",")).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, proxy_url: Option<&str>, no_proxy: &str) -> Result<Option<String>, LoginError> {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy.example:3128".to_owned()),
            "NO_PROXY" => Some(no_proxy.to_owned()),
            _ => None,
        };
        Ok(choose(&server.parse().unwrap(), proxy_url, variable)?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("https://api.corp.example", "", false),
            ("https://api.corp.example", "other.example,", false),
            ("https://api.corp.example", ",, not a host ,api.corp.example,", true),
            ("https://api.corp.example", "corp.example", true),
            ("https://api.corp.example", "*.corp.example", true),
            ("https://api.corp.example", "orp.example", false),
            ("https://api.corp.example:6443", "api.corp.example:6443", true),
            ("https://api.corp.example:6443", "api.corp.example:443", false),
            ("https://192.0.2.7:6443", "192.0.2.0/24,", true),
            ("https://192.0.2.7:6443", "a,*", true),
            ("https://[2001:db8::7]:6443", "[2001:db8::7]:6443", true),
            ("https://127.0.0.1:6443", "", true),
        ] {
            let expected = if is_direct { None } else { Some("http://proxy.example:3128/".to_owned()) };
            assert_eq!(chosen(server, None, no_proxy).unwrap(), expected, "{server} with {no_proxy:?}");
        }
    }

    #[test]
    fn a_kubeconfigs_proxy_always_applies_and_a_bad_one_is_not_quoted() {
        let proxy = chosen("https://127.0.0.1", Some("socks5://me:secret@bastion.example:1080"), "*");
        assert_eq!(proxy.unwrap().as_deref(), Some("socks5://bastion.example:1080/"));
        let error = chosen("https://127.0.0.1", Some("ftp://me:secret@bastion.example"), "").unwrap_err();
        assert_eq!(error.to_string(), "its `proxy-url` is not an http, https or socks5 URL");
    }
}
