//! kube's layers, on connections that present one credential.
//!
//! `Client::try_from` is not used. It refuses X.509 v1 client certificates, which `openssl x509 -req` makes, and it
//! runs a credential plugin three times at first, and then for every request that is near the token's expiry.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Uri};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::config::AuthInfo;
use kube::{Client, Config};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys};
use tower::retry::RetryLayer;
use tower::{BoxError, Service, ServiceBuilder};

use super::credential::{Credential, Identity};
use super::{LoginError, login_error};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// So that a NAT or a load balancer does not forget a quiet watch.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) fn client(
    cluster: &Config,
    proxy: Option<&Intercept>,
    user: AuthInfo,
    credential: &Credential,
) -> Result<Client, LoginError> {
    let mut config = cluster.clone();
    config.auth_info = AuthInfo::default();
    let mut tls = config.rustls_client_config()?;
    if let Some(identity) = &credential.identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified_key(identity, &tls)?));
    }
    // What is left for kube's layers is impersonation, a password, or an auth provider that gave no token.
    config.auth_info = AuthInfo { token: None, token_file: None, exec: None, ..user };
    if let Some(token) = &credential.token {
        config.auth_info = AuthInfo { auth_provider: None, password: None, ..config.auth_info };
        config.headers.push((AUTHORIZATION, bearer(token)?));
    }

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // A small message on an `exec` stream must not wait for the answer to the last one.
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    let Some(proxy) = proxy else { return client_over(tcp, tls, &config) };
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
        let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy.wrap_connector(tcp));
        if let Some(login) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(login.clone());
        }
        client_over(tunnel, tls, &config)
    } else {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((name, password)) = proxy.raw_auth() {
            socks = socks.with_auth(name.to_owned(), password.to_owned());
        }
        client_over(socks, tls, &config)
    }
}

fn client_over<C>(connector: C, tls: ClientConfig, config: &Config) -> Result<Client, LoginError>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.as_ref().filter(|name| !name.is_empty()) {
        let name = ServerName::try_from(name.clone())
            .map_err(|_| LoginError(format!("its `tls-server-name` {name:?} is not a host name")))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(connector));
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    connector.set_write_timeout(config.write_timeout);
    let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(RetryLayer::new(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}

fn bearer(token: &str) -> Result<HeaderValue, LoginError> {
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| LoginError("its token has a line break or a control character".to_owned()))?;
    header.set_sensitive(true);
    Ok(header)
}

fn certified_key(identity: &Identity, tls: &ClientConfig) -> Result<CertifiedKey, LoginError> {
    let fault = |message: &str| LoginError(message.to_owned());
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&identity.certificate).collect();
    let chain =
        chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| fault("its client certificate is not PEM"))?;
    let key = PrivateKeyDer::from_pem_slice(&identity.key).map_err(|_| fault("its client key is not PEM"))?;
    let key = tls.crypto_provider().key_provider.load_private_key(key);
    let key = key.map_err(|_| fault("its client key is not RSA of 2048 bits or more, P-256, P-384 or Ed25519"))?;
    let certified = CertifiedKey::new(chain, key);
    // Whether a certificate that rustls cannot parse will do is for the server to say.
    if matches!(certified.keys_match(), Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch))) {
        return Err(fault("its client key does not belong to its client certificate"));
    }
    Ok(certified)
}

impl From<kube::Error> for LoginError {
    fn from(error: kube::Error) -> Self {
        login_error(&error).unwrap_or_else(|| Self(error.to_string()))
    }
}
