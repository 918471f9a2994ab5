//! The tutorial and the how-to pages do what they say.

use serde_json::json;

use crate::containers::in_containers;
use crate::harness::manual::Page;
use crate::harness::{OnCluster, Project, shell, suite_setting};
use crate::{base, create_cluster_wide, kubectl_with};

const PYTHON: &str = "python:3.12-slim";
const PYTORCH: &str = "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime";
const REGISTRY: &str = "ghcr.io/acme/circle";

/// What a reader has: no variable of Podwright's, and a kube context whose namespace has the claim `outputs`.
fn readers_cluster() -> OnCluster {
    let mut cluster = Project::new("").on_cluster();
    cluster.project.env.retain(|name, _| !name.starts_with("PODWRIGHT_"));
    let kubeconfig = cluster.outside("kubeconfig");
    std::fs::copy(suite_setting("KUBECONFIG"), &kubeconfig).unwrap();
    cluster.project.set("KUBECONFIG", kubeconfig.display());
    shell(cluster.tool("kubectl").args(["config", "set-context", "--current", "--namespace", &cluster.namespace]));

    let folder = format!("/var/tmp/podwright-test-storage/{}", cluster.namespace);
    let (size, modes) = (json!({"storage": "1Gi"}), json!(["ReadWriteMany"]));
    let volume = json!({
        "capacity": size, "accessModes": modes, "hostPath": {"path": folder, "type": "DirectoryOrCreate"},
        "claimRef": {"namespace": cluster.namespace, "name": "outputs"},
    });
    create_cluster_wide(&cluster, json!({"apiVersion": "v1", "kind": "PersistentVolume", "spec": volume}));
    let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": cluster.namespace});
    let claim =
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "outputs"}, "spec": claim});
    kubectl_with(&cluster, "create -f -", &claim.to_string());
    cluster
}

fn repository(cluster: &OnCluster) -> String {
    format!("{}/{}", suite_setting("REGISTRY"), cluster.namespace)
}

/// Follows a how-to page, with one of the test's bases in place of the page's `image`.
fn follow_on_cluster(name: &str, image: &str, own_base: &str) -> OnCluster {
    let cluster = readers_cluster();
    let page = Page::read(&format!("docs/how-to/{name}.md"));
    page.with(image, &base(own_base)).with(REGISTRY, &repository(&cluster)).follow(&cluster, "circle");
    cluster
}

#[test]
#[ignore = "needs the test cluster"]
fn slow_the_tutorial_leads_from_init_to_a_downloaded_checkpoint() {
    let mut cluster = readers_cluster();
    // The reader's own Python, which has PyTorch.
    let layer = format!("{}/torch.tar.gz", suite_setting("BASE_LAYERS"));
    shell(cluster.tool("tar").args(["-xf", &layer, "-C"]).arg(cluster.outside("")));
    let path = format!("{}:{}", cluster.outside("opt/conda/bin").display(), cluster.env["PATH"]);
    cluster.project.set("PATH", path);

    // `init` names a public image, which a local run does not use. The test's own takes its place before any other run.
    let heading = "## Run it on the cluster\n";
    let own_base = format!(
        "{heading}```diff file=podwright.yaml\n-        image: {PYTORCH}\n+        image: {}\n```\n",
        base("torch")
    );
    let page = Page::read("docs/tutorial.md").with(heading, &own_base);
    page.with(REGISTRY, &repository(&cluster)).follow(&cluster, "circle");
}

#[test]
#[ignore = "needs the test cluster"]
fn the_page_on_secrets_holds() {
    let cluster = follow_on_cluster("secrets", PYTHON, "debian");
    assert!(!cluster.kubectl("get pods,configmaps -o json").contains("example-token"));
}

#[test]
#[ignore = "needs the test cluster"]
fn slow_the_page_on_data_and_checkpoints_holds() {
    follow_on_cluster("data-and-checkpoints", PYTHON, "debian");
}

#[test]
#[ignore = "needs the test cluster"]
fn the_page_on_preemptible_nodes_holds() {
    follow_on_cluster("preemptible-nodes", PYTHON, "debian");
}

#[test]
#[ignore = "needs the test cluster"]
fn slow_the_page_on_debugging_a_hang_holds() {
    follow_on_cluster("debugging-a-hang", PYTORCH, "torch");
}

#[test]
#[ignore = "needs Podman, apt's package source and the test registry"]
fn slow_the_page_on_system_packages_holds() {
    // The test's base has no package source, so it gets this machine's, as a folder with the packages that the page needs.
    let maker = Project::new(&format!(
        "version: 1\nname: maker\nworkspaces: {{source: {{path: source, dest: /}}}}\n\
         jobs: {{job: {{roles: [{{name: main, image: '{}', workspaces: [source]}}]}}}}\n",
        base("apt")
    ));
    maker.write("source/etc/apt/sources.list", "deb [trusted=yes] file:/debs ./\n").write("source/debs/Packages", "");
    let download = "apt-get download jq libjq1 libonig5 && for deb in *.deb; do
        dpkg-deb --field $deb; echo Filename: ./$deb; echo Size: $(stat -c %s $deb); echo SHA256: $(sha256sum <$deb | cut -c-64); echo
    done >Packages";
    shell(std::process::Command::new("sh").args(["-ec", download]).current_dir(maker.path("source/debs")));
    let build = format!("build --registry {}/manual", suite_setting("REGISTRY"));
    let parent = maker.summary(&build).images("job").remove(0);

    let mut project = in_containers(Project::new(""));
    project.env.remove("PODWRIGHT_BACKEND");
    project.write("../containers.conf", "[containers]\ndefault_ulimits = []\nnetns = \"host\"\n");
    Page::read("docs/how-to/system-packages.md").with(PYTHON, &parent).follow(&project, "circle");
}
