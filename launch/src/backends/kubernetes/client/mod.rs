//! The client for the API server. It takes the kubeconfigs that kubectl takes, and stays logged in for as long as a run.

mod credential;
mod kubeconfig;
mod login;
mod oidc;
mod plugin;
mod proxy;
mod transport;

use std::sync::Arc;

use kube::Client;

use self::kubeconfig::Context;
use self::login::Login;

/// Its text never holds a credential, nor anything that may: a plugin's output, a line of a kubeconfig, a proxy's URL.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct LoginError(String);

pub(super) struct Connection {
    /// Its default namespace is the context's.
    pub client: Client,
    pub host: String,
}

pub(super) async fn connect(context_name: Option<&str>) -> Result<Connection, LoginError> {
    let context = Context::load(context_name)?;
    let host = context.config.cluster_url.host().unwrap_or_default().to_owned();
    let namespace = context.config.default_namespace.clone();
    let login = Arc::new(Login::new(context).await?);
    let service = tower::service_fn(move |request| Arc::clone(&login).send(request));
    Ok(Connection { client: Client::new(service, namespace), host })
}

/// Why a request could not be given a credential, if that is what failed.
pub(super) fn login_error(error: &kube::Error) -> Option<LoginError> {
    match error {
        kube::Error::Service(cause) if !cause.is::<kube::client::AuthError>() => cause.downcast_ref().cloned(),
        // kube's own account quotes what the provider's command printed.
        kube::Error::Service(_) | kube::Error::Auth(_) => Some(LoginError("its auth provider failed".to_owned())),
        _ => None,
    }
}

/// The innermost error says what happened.
pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
