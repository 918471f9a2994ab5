//! Calls to the API server. Each has a time-out, is retried for a while, and fails with a remedy.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::core::{DynamicObject, GroupVersionKind, Request};
use kube::{Api, Client, Resource};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::client::{self, Connection};
use super::server_messages::{Denial, WebhookFault, denial, is_container_gone, webhook_fault};
use crate::error::{Error, ErrorKind};
use crate::names::is_name;
use crate::stored::to_json;

const CALL_TIMEOUT: Duration = Duration::from_secs(45);
const RETRY_FOR: Duration = Duration::from_secs(20);
/// If the cluster has never answered, its address is likely wrong.
const RETRY_FIRST_CALL_FOR: Duration = Duration::from_secs(2);
pub(super) const PAGE_SIZE: u32 = 250;

#[derive(Clone)]
pub(crate) struct Cluster {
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

/// Turns the API's answer with this HTTP status into `None`.
pub(super) fn none_on_status<T>(code: u16, result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(None),
        other => other.map(Some),
    }
}

/// Makes an object go when this record does.
pub(super) fn owned_by(record: &ConfigMap) -> Value {
    json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": record.metadata.name, "uid": record.metadata.uid}])
}

/// A supervisor waits for the user to log in, as it waits for a server to return.
fn logged_out(action: &str, cause: &str) -> Error {
    Error::transient(format!("cannot {action}: {cause}"), "log in to the cluster again")
}

fn lacks_right(status: &kube::core::Status) -> bool {
    status.code == 403 && webhook_fault(&status.message).is_none() && denial(&status.message) == Denial::MissingRight
}

impl Cluster {
    pub(super) async fn connect(context: Option<&str>, namespace: Option<&str>) -> Result<Self, Error> {
        let Connection { client, host: address } = client::connect(context).await.map_err(|cause| {
            Error::misuse(
                format!("cannot use the Kubernetes configuration: {cause}"),
                "check KUBECONFIG and --context; `kubectl get pods` should work",
            )
        })?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
        if !is_name(&namespace) {
            return Err(Error::misuse(
                format!("{namespace:?} is not a namespace's name"),
                "use lower-case letters, digits and hyphens",
            ));
        }
        Ok(Self { client, namespace, address, has_answered: Arc::default() })
    }

    pub(super) fn api<K: Namespaced>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// `action` completes "cannot ..." in an error.
    pub(super) async fn call<T, F: Future<Output = kube::Result<T>>>(
        &self,
        action: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Error> {
        let started = Instant::now();
        loop {
            let error = match tokio::time::timeout(CALL_TIMEOUT, request()).await {
                Ok(Ok(value)) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                // The server has answered. The supervisor tries again, and meanwhile keeps its own time limits.
                Ok(Err(kube::Error::Api(status))) if webhook_fault(&status.message).is_some() => {
                    return Err(self.explain(action, &kube::Error::Api(status)));
                }
                Ok(Err(error)) => self.explain(action, &error),
                Err(_) => self.unavailable(action, "it does not answer"),
            };
            let limit = if self.has_answered.load(Ordering::Relaxed) { RETRY_FOR } else { RETRY_FIRST_CALL_FOR };
            if !error.is_transient() || started.elapsed() > limit {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(200..600))).await;
        }
    }

    fn unavailable(&self, action: &str, cause: &str) -> Error {
        let message = format!("cannot {action}: the API server at {} is unavailable: {cause}", self.address);
        Error::transient(message, "check the network, any VPN, and --context; `kubectl get pods` should work")
    }

    pub(super) fn explain(&self, action: &str, error: &kube::Error) -> Error {
        let status = match error {
            kube::Error::Api(status) => status,
            other => {
                return match client::login_error(other) {
                    Some(cause) => logged_out(action, &format!("the kubeconfig gives no login: {cause}")),
                    None => self.unavailable(action, &client::root_cause(other)),
                };
            }
        };
        let refused = |hint: &str| Error::new(format!("cannot {action}: {}", status.message), hint);
        match webhook_fault(&status.message) {
            Some(WebhookFault::Failing) => {
                let message = format!("cannot {action}: an admission webhook is failing: {}", status.message);
                return Error::transient(message, "tell the cluster's administrator");
            }
            Some(WebhookFault::Denies) => {
                return refused("meet the webhook's rule; `podwright render` shows the objects");
            }
            None => {}
        }
        match status.code {
            409 | 429 | 500.. => self.unavailable(action, &status.message),
            401 => logged_out(action, "the cluster does not accept the login, which may have expired"),
            403 => match denial(&status.message) {
                Denial::ServerIsStarting => self.unavailable(action, &status.message),
                Denial::QuotaIsUsedUp => Error {
                    kind: ErrorKind::OverQuota,
                    ..refused("ask for fewer resources, or raise the namespace's quota")
                },
                Denial::QuotaRule => refused("set the `resources` that the namespace's quota requires"),
                Denial::PodSecurity => {
                    refused("give the role a `pod` with the securityContext that the namespace requires")
                }
                Denial::NoSuchServiceAccount => refused("check `kubernetes.serviceAccount`"),
                Denial::NoSuchPriorityClass => refused("check `priorityClass` against `kubectl get priorityclasses`"),
                Denial::MissingRight => {
                    refused("ask the cluster's administrator for the rights in Podwright's deploy/rbac.yaml")
                }
            },
            404 => refused("check --namespace"),
            _ => refused("check the role's `pod`, `volumes` and `tolerations`; `podwright render` shows the objects"),
        }
    }

    /// Opens a WebSocket to one of a pod's subresources, such as `pods/exec`.
    pub(super) async fn upgrade(
        &self,
        subresource: &str,
        pod: &str,
        request: impl Fn(Request) -> Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<kube::client::Connection, Error> {
        let connect = async || {
            let request = request(self.requests("v1", "Pod")).map_err(kube::Error::BuildRequest)?;
            match self.client.connect(request).await {
                Err(kube::Error::Api(status)) if lacks_right(&status) => Ok(Err(self.missing_right(subresource))),
                // The pod has ended or gone since it was read.
                Err(kube::Error::Api(status))
                    if matches!(status.code, 400 | 404) || is_container_gone(&status.message) =>
                {
                    let message = format!("cannot reach pod {pod}: {}", status.message);
                    Ok(Err(Error::transient(message, "see `podwright status`")))
                }
                other => other.map(Ok),
            }
        };
        self.call(&format!("reach pod {pod}"), connect).await?
    }

    /// For a subresource of pods. If the server does not say, the first use will.
    pub(super) async fn check_right(&self, subresource: &str) -> Result<(), Error> {
        let attributes =
            json!({"namespace": self.namespace, "verb": "get", "resource": "pods", "subresource": subresource});
        let review = json!({"spec": {"resourceAttributes": attributes}});
        let review: SelfSubjectAccessReview = serde_json::from_value(review).unwrap_or_default();
        let (api, params) = (Api::all(self.client.clone()), PostParams::default());
        match self.call("ask for the account's rights", || api.create(&params, &review)).await {
            Ok(SelfSubjectAccessReview { status: Some(status), .. }) if !status.allowed => {
                Err(self.missing_right(&format!("pods/{subresource}")))
            }
            _ => Ok(()),
        }
    }

    fn missing_right(&self, subresource: &str) -> Error {
        Error::misuse(
            format!("the account lacks the right to `get` and `create` {subresource} in namespace {}", self.namespace),
            "ask the cluster's administrator for the Role `podwright-reach` of Podwright's deploy/rbac.yaml",
        )
    }

    /// Keeps only what `convert` makes of each object, a page at a time.
    pub(super) async fn list_all<K: Namespaced, T>(
        &self,
        params: ListParams,
        convert: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let api = self.api::<K>();
        let action = format!("list {}", K::plural(&()));
        let mut params = params.limit(PAGE_SIZE);
        let mut items = Vec::new();
        loop {
            let page = self.call(&action, || api.list(&params)).await?;
            items.extend(page.items.into_iter().filter_map(&convert));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// For kinds that have no type here. `None` if there is nothing at the path.
    pub(super) async fn get_path<T: DeserializeOwned>(&self, action: &str, path: &str) -> Result<Option<T>, Error> {
        let ask = async || {
            let request = http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?;
            none_on_status(404, self.client.request(request).await)
        };
        self.call(action, ask).await
    }

    fn requests(&self, api_version: &str, kind: &str) -> Request {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = kube::core::ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Request::new(DynamicObject::url_path(&resource, Some(&self.namespace)))
    }

    /// `None` if the name is taken.
    pub(super) async fn create<T: DeserializeOwned>(
        &self,
        mut object: Value,
        owner: Option<&ConfigMap>,
    ) -> Result<Option<T>, Error> {
        if let Some(record) = owner {
            object["metadata"]["ownerReferences"] = owned_by(record);
        }
        self.post(&object, "").await
    }

    /// Asks the server whether it would take the object: its rights, validation and admission all apply.
    pub(super) async fn dry_run_create(&self, object: &Value) -> Result<(), Error> {
        self.post::<IgnoredAny>(object, "&dryRun=All").await?;
        Ok(())
    }

    /// A field that the server does not know is an error, not dropped.
    async fn post<T: DeserializeOwned>(&self, object: &Value, query: &str) -> Result<Option<T>, Error> {
        let kind = object["kind"].as_str().unwrap_or_default();
        let path = self.requests(object["apiVersion"].as_str().unwrap_or_default(), kind).url_path;
        let url = format!("{path}?fieldValidation=Strict&fieldManager=podwright{query}");
        let send = async || {
            let request = http::Request::post(&url).header("content-type", "application/json").body(to_json(object));
            match self.client.request(request.map_err(kube::Error::HttpError)?).await {
                Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => Ok(None),
                other => other.map(Some),
            }
        };
        self.call(&format!("create a {kind}"), send).await
    }

    /// Also succeeds if the object is gone, or if the preconditions rule out the one that has its name.
    pub(super) async fn delete(
        &self,
        api_version: &str,
        kind: &str,
        name: &str,
        params: &DeleteParams,
    ) -> Result<(), Error> {
        let send = async || {
            let request = self.requests(api_version, kind).delete(name, params).map_err(kube::Error::BuildRequest)?;
            none_on_status(409, none_on_status(404, self.client.request_text(request).await))
        };
        self.call(&format!("delete a {kind}"), send).await?;
        Ok(())
    }
}
