//! A project in a namespace of its own on the test cluster.

use std::process::Command;

use serde_json::Value;

use super::{Project, eventually, shell};

/// The cluster suite's settings, which `tests/cluster/suite` exports. Tests never use the caller's own kube context.
#[track_caller]
pub fn suite_setting(name: &str) -> String {
    std::env::var(format!("PODWRIGHT_TEST_{name}"))
        .unwrap_or_else(|_| panic!("PODWRIGHT_TEST_{name} is not set: use tests/cluster/suite"))
}

/// A project that runs in a new namespace of the test cluster, and pushes to a repository of its own.
pub struct OnCluster {
    pub project: Project,
    pub namespace: String,
}

impl Project {
    /// `{bases}` in the workflow becomes the folder of the test registry that holds the base images.
    pub fn on_cluster(mut self) -> OnCluster {
        let (registry, namespace) = (suite_setting("REGISTRY"), format!("test-{:x}", fastrand::u32(..)));
        self.write("podwright.yaml", self.read("podwright.yaml").replace("{bases}", &format!("{registry}/base")));
        let kubeconfig = suite_setting("KUBECONFIG");
        // Without the file, kubectl would try a default address.
        assert!(std::path::Path::new(&kubeconfig).exists(), "the cluster is down: run `tests/cluster/cluster up`");
        self.set("KUBECONFIG", kubeconfig).set("PODWRIGHT_BACKEND", "kubernetes");
        self.set("PODWRIGHT_NAMESPACE", &namespace).set("PODWRIGHT_REGISTRY", format!("{registry}/{namespace}"));
        let cluster = OnCluster { project: self, namespace };
        cluster.kubectl(&format!("create namespace {}", cluster.namespace));
        eventually("the namespace's account", || {
            cluster.kubectl("get serviceaccounts -o name").contains("default").then_some(())
        });
        cluster
    }
}

impl OnCluster {
    /// As the cluster's administrator. `line` is split at spaces.
    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        shell(self.kubectl_command().args(line.split_whitespace()))
    }

    pub fn kubectl_command(&self) -> Command {
        let mut command = self.project.tool("kubectl");
        command.env("KUBECONFIG", suite_setting("KUBECONFIG")).args(["--namespace", &self.namespace]);
        command
    }

    pub fn objects(&self, kind: &str) -> Vec<Value> {
        serde_json::from_str::<Value>(&self.kubectl(&format!("get {kind} -o json"))).unwrap()["items"]
            .as_array()
            .unwrap()
            .clone()
    }
}

impl std::ops::Deref for OnCluster {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Drop for OnCluster {
    fn drop(&mut self) {
        _ = self.kubectl_command().args(["delete", "namespace", &self.namespace, "--wait=false"]).output();
    }
}
