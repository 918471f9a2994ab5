//! Finds the cluster and the user: in a kubeconfig's context, or else in the pod that this runs in.
//!
//! kube's `Config::from_kubeconfig` is not used, since it refuses lists in `NO_PROXY` that kubectl takes.

use std::env;
use std::path::PathBuf;

use hyper_util::client::proxy::matcher::Intercept;
use kube::Config;
use kube::config::{AuthInfo, ExecAuthCluster, Kubeconfig, KubeconfigError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{LoginError, proxy};

pub(super) struct Context {
    /// `None` for a pod's own account.
    name: Option<String>,
    pub config: Config,
    pub proxy: Option<Intercept>,
}

impl Context {
    /// `None` is the current context.
    pub(super) fn load(name: Option<&str>) -> Result<Self, LoginError> {
        let found = match read_files() {
            Err(error @ KubeconfigError::Parse(_)) => return Err(error.into()),
            Err(error) => Err(error.into()),
            Ok(kubeconfig) => Self::find(&kubeconfig, name),
        };
        found.or_else(|error| match Config::incluster() {
            Ok(config) if name.is_none() => Ok(Self { name: None, config, proxy: None }),
            _ => Err(error),
        })
    }

    /// The user as the kubeconfig has it now. The context stays the same, whichever has since become the current one.
    pub(super) fn current_user(&self) -> Result<AuthInfo, LoginError> {
        let (Some(name), Ok(kubeconfig)) = (&self.name, read_files()) else {
            return Ok(self.config.auth_info.clone());
        };
        let current = Self::find(&kubeconfig, Some(name))?;
        if current.config.cluster_url != self.config.cluster_url {
            return Err(LoginError(format!("context {name:?} now names another server")));
        }
        Ok(current.config.auth_info)
    }

    fn find(kubeconfig: &Kubeconfig, name: Option<&str>) -> Result<Self, LoginError> {
        let name = name.or(kubeconfig.current_context.as_deref()).ok_or(KubeconfigError::CurrentContextNotSet)?;
        let context = kubeconfig.contexts.iter().find(|named| named.name == name);
        let context = context
            .and_then(|named| named.context.as_ref())
            .ok_or_else(|| KubeconfigError::LoadContext(name.to_owned()))?;
        let cluster = kubeconfig.clusters.iter().find(|named| named.name == context.cluster);
        let cluster = cluster
            .and_then(|named| named.cluster.as_ref())
            .ok_or_else(|| KubeconfigError::LoadClusterOfContext(context.cluster.clone()))?;
        let user = kubeconfig.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
        let server = cluster.server.as_deref().ok_or(KubeconfigError::MissingClusterUrl)?;
        // This reads the certificate authority's file, if there is one.
        let cluster_info = ExecAuthCluster::try_from(cluster)?;

        let mut config = Config::new(server.parse().map_err(KubeconfigError::ParseClusterUrl)?);
        if let Some(namespace) = context.namespace.as_ref().filter(|namespace| !namespace.is_empty()) {
            config.default_namespace.clone_from(namespace);
        }
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
        config.tls_server_name.clone_from(&cluster.tls_server_name);
        config.root_cert = cluster_info.certificate_authority_data.as_deref().map(certificates).transpose()?;
        config.auth_info = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
        if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
            exec.cluster = Some(cluster_info);
        }
        let proxy = proxy::choose(&config.cluster_url, cluster.proxy_url.as_deref(), |name| env::var(name).ok())?;
        Ok(Self { name: Some(name.to_owned()), config, proxy })
    }
}

/// The kubeconfig's files. Of several, those that are missing are left out.
pub(super) fn files() -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = env::split_paths(&env::var_os("KUBECONFIG").unwrap_or_default()).collect();
    paths.retain(|path| !path.as_os_str().is_empty());
    if paths.is_empty() {
        paths.push(env::home_dir().unwrap_or_default().join(".kube/config"));
    }
    if paths.iter().any(|path| path.exists()) {
        paths.retain(|path| path.exists());
    }
    paths
}

fn read_files() -> Result<Kubeconfig, KubeconfigError> {
    let mut merged = Kubeconfig::default();
    for path in files() {
        merged = merged.merge(Kubeconfig::read_from(path)?)?;
    }
    Ok(merged)
}

fn certificates(pem: &[u8]) -> Result<Vec<Vec<u8>>, LoginError> {
    let mut certificates = Vec::new();
    for certificate in CertificateDer::pem_slice_iter(pem) {
        let certificate = certificate.map_err(|_| LoginError("its certificate authority is not PEM".to_owned()))?;
        certificates.push(certificate.to_vec());
    }
    Ok(certificates)
}

impl From<KubeconfigError> for LoginError {
    fn from(error: KubeconfigError) -> Self {
        match error {
            // The parser quotes the file.
            KubeconfigError::Parse(_) => Self("failed to parse kubeconfig YAML".to_owned()),
            other => Self(other.to_string()),
        }
    }
}
