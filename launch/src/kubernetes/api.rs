//! Calls to the API server: each has a time-out, outlasts a short absence, and fails with a remedy.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams};
use kube::config::KubeConfigOptions;
use kube::core::{DynamicObject, GroupVersionKind, Request};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::record;
use crate::error::{Error, Kind};
use crate::record::encode;

const CALL_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a call is tried again: briefly if the cluster has never answered, since then the address is likely wrong.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

#[derive(Clone)]
pub struct Cluster {
    pub(super) client: Client,
    pub(super) namespace: String,
    address: String,
    has_answered: Arc<AtomicBool>,
}

pub(super) trait Namespaced:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug
{
}
impl<T: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + DeserializeOwned + Debug> Namespaced
    for T
{
}

/// Turns the API's answer with this code into `None`.
pub(super) fn unless<T>(code: u16, result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(None),
        other => other.map(Some),
    }
}

impl Cluster {
    pub async fn connect(context: Option<&str>, namespace: Option<&str>) -> Result<Self, Error> {
        let unusable = |cause: String| {
            Error::misuse(
                format!("cannot use the Kubernetes configuration: {cause}"),
                "check KUBECONFIG and --context; `kubectl get pods` should work",
            )
        };
        let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
        // A parser's error may quote a line of the file, and so a credential.
        let first_line =
            |error: &dyn std::error::Error| unusable(error.to_string().lines().next().unwrap_or_default().to_owned());
        let mut config = match Config::from_kubeconfig(&options).await {
            Ok(config) => config,
            Err(error @ kube::config::KubeconfigError::Parse(_)) => {
                return Err(unusable(error.to_string().split(':').next().unwrap_or_default().to_owned()));
            }
            Err(error) => Config::incluster().ok().filter(|_| context.is_none()).ok_or_else(|| first_line(&error))?,
        };
        config.connect_timeout = Some(Duration::from_secs(10));
        let namespace = namespace.map_or_else(|| config.default_namespace.clone(), str::to_owned);
        if !crate::names::is_name(&namespace) {
            return Err(Error::misuse(
                format!("{namespace:?} is not a namespace's name"),
                "use lower-case letters, digits and hyphens",
            ));
        }
        let address = config.cluster_url.host().unwrap_or_default().to_owned();
        let client = Client::try_from(config).map_err(|error| match error {
            kube::Error::Auth(_) => unusable("its login plugin failed".to_owned()),
            other => first_line(&other),
        })?;
        Ok(Self { client, namespace, address, has_answered: Arc::default() })
    }

    pub(super) fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(super) async fn call<T, F: Future<Output = kube::Result<T>>>(
        &self,
        what: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Error> {
        let started = Instant::now();
        loop {
            let error = match tokio::time::timeout(CALL_TIMEOUT, request()).await {
                Ok(Ok(value)) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                Ok(Err(error)) => self.explain(what, &error),
                Err(_) => self.unreachable(what, "it does not answer"),
            };
            if error.kind != Kind::Passing
                || started.elapsed() > PATIENCE[usize::from(self.has_answered.load(Ordering::Relaxed))]
            {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(200..600))).await;
        }
    }

    fn unreachable(&self, what: &str, cause: &str) -> Error {
        let message = format!("cannot {what}: the API server at {} is away: {cause}", self.address);
        Error { kind: Kind::Passing, ..Error::new(message, "check the cluster and --context") }
    }

    pub(super) fn explain(&self, what: &str, error: &kube::Error) -> Error {
        let status = match error {
            kube::Error::Api(status) => status,
            // The plugin's own output may hold a token.
            kube::Error::Auth(_) => {
                return Error::new(format!("cannot {what}: the login plugin failed"), "log in to the cluster again");
            }
            other => {
                let causes = std::iter::successors(Some(other as &dyn std::error::Error), |cause| cause.source());
                return self.unreachable(what, &causes.last().map(ToString::to_string).unwrap_or_default());
            }
        };
        let says = |text: &str| status.message.contains(text);
        let hint = match status.code {
            409 | 429 | 500.. => return self.unreachable(what, &status.message),
            // A server that has just started refuses all until it has read its roles.
            403 if says("not yet ready") || says("RBAC: ") => return self.unreachable(what, &status.message),
            401 => "log in to the cluster again",
            403 if says("quota") => "ask for fewer resources, or raise the namespace's quota",
            403 if says("PodSecurity") => "give the role a `pod` with the securityContext that the namespace requires",
            403 if says("serviceaccount") && says("not found") => "check `kubernetes.serviceAccount`",
            403 => "the account needs the rights in deploy/rbac.yaml",
            404 => "check --namespace",
            _ => "check the role's `pod`, `volumes` and `tolerations`; `podwright render` shows the objects",
        };
        Error::new(format!("cannot {what}: {}", status.message), hint)
    }

    /// Keeps only what `take` makes of each object, a page at a time.
    pub(super) async fn list_all<K: Namespaced, T>(
        &self,
        params: ListParams,
        take: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let (api, what) = (self.api::<K>(), format!("list {}", K::plural(&())));
        let (mut params, mut taken) = (params.limit(250), Vec::new());
        loop {
            let page = self.call(&what, || api.list(&params)).await?;
            taken.extend(page.items.into_iter().filter_map(&take));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(taken);
            }
        }
    }

    pub(super) async fn record_object(&self, name: &str) -> Result<Option<ConfigMap>, Error> {
        if !crate::names::is_name(name) {
            return Ok(None);
        }
        let api = self.api::<ConfigMap>();
        Ok(self.call("read the run's record", || api.get_opt(name)).await?.filter(record::is_record))
    }

    fn requests(&self, api_version: &str, kind: &str) -> Request {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = kube::core::ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Request::new(DynamicObject::url_path(&resource, Some(&self.namespace)))
    }

    /// `None` if the name is taken. A field that the server does not know is an error, not dropped.
    pub(super) async fn create<T: DeserializeOwned>(
        &self,
        object: &Value,
        owner: Option<&ConfigMap>,
    ) -> Result<Option<T>, Error> {
        let mut object = object.clone();
        if let Some(owner) = owner.map(|owner| &owner.metadata) {
            object["metadata"]["ownerReferences"] =
                json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": owner.name, "uid": owner.uid}]);
        }
        let [api_version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
        let url =
            format!("{}?fieldValidation=Strict&fieldManager=podwright", self.requests(api_version, kind).url_path);
        let send = async || {
            let request = http::Request::post(&url).header("content-type", "application/json").body(encode(&object));
            match self.client.request(request.map_err(kube::Error::HttpError)?).await {
                Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => Ok(None),
                other => other.map(Some),
            }
        };
        self.call(&format!("create a {kind}"), send).await
    }

    /// Succeeds if the object is gone, or is a namesake that the preconditions rule out.
    pub(super) async fn delete(
        &self,
        api_version: &str,
        kind: &str,
        name: &str,
        params: &DeleteParams,
    ) -> Result<(), Error> {
        let send = async || {
            let request = self.requests(api_version, kind).delete(name, params).map_err(kube::Error::BuildRequest)?;
            unless(409, unless(404, self.client.request_text(request).await)).map(drop)
        };
        self.call(&format!("delete a {kind}"), send).await
    }
}
