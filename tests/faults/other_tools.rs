//! Checks against what others wrote: a real registry for the client, and real clients for the mock.

use std::collections::BTreeSet;
use std::net::{TcpListener, TcpStream};

use oci_client::client::{Client, ClientConfig, ClientProtocol, ImageData};
use oci_client::config::ConfigFile;
use oci_client::manifest::{
    IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE as DOCKER_GZIP, IMAGE_LAYER_GZIP_MEDIA_TYPE as OCI_GZIP,
};
use oci_client::secrets::RegistryAuth;
use podwright_registry_mock::{Auth, Bearer, Quirks, digest_of, gzip};
use serde_json::json;

use crate::harness::{Running, eventually, shell};
use crate::images::{Draft, OCI_MANIFEST, Pulled, layer};
use crate::site::{Site, digest, noise};

fn sh(site: &Site, script: &str) -> String {
    shell(site.tool("sh").args(["-ec", &script.replace("{host}", &site.host())]))
}

/// oci-client checks the manifest and each blob against its digest.
fn pull_with_oci_client(reference: &str, login: &RegistryAuth) -> ImageData {
    #[allow(deprecated, reason = "ring is the provider that the program is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let reference: oci_client::Reference = reference.parse().unwrap();
    // The mock also answers as a proxy. Naming it keeps oci-client from using the proxy in the test's own environment.
    let http_proxy = Some(format!("http://{}", reference.registry()));
    let client = Client::new(ClientConfig { protocol: ClientProtocol::Http, http_proxy, ..ClientConfig::default() });
    tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(client.pull(&reference, login, vec![OCI_GZIP, DOCKER_GZIP]))
        .unwrap()
}

#[test]
fn oci_client_pulls_the_image_whatever_its_base() {
    for base in ["scratch", "{host}/base:1", "{host}/base:docker"] {
        let site = Site::new();
        Draft::new(&site.registry).docker().layer(DOCKER_GZIP, &["a = b"]).put("docker");
        let summary = site.describe(base, "", "").summary("build");
        site.registry.set_auth(Auth::Bearer(Bearer { login: Some("ada:hunter2".to_owned()), ..Bearer::default() }));
        let image =
            pull_with_oci_client(&summary.images("train")[0], &RegistryAuth::Basic("ada".into(), "hunter2".into()));
        assert_eq!(image.digest.as_ref(), summary.digests("train").first());

        let config: ConfigFile = serde_json::from_slice(&image.config.data).unwrap();
        let mut diff_ids = Vec::new();
        let mut paths = Vec::new();
        for layer in &image.layers {
            let mut tar = Vec::new();
            std::io::copy(&mut flate2::read::GzDecoder::new(&layer.data[..]), &mut tar).unwrap();
            diff_ids.push(digest_of(&tar));
            for entry in tar::Archive::new(&tar[..]).entries().unwrap() {
                paths.push(entry.unwrap().path().unwrap().display().to_string());
            }
        }
        // The layers come in the order in which their downloads ended.
        assert_eq!(BTreeSet::from_iter(diff_ids), BTreeSet::from_iter(config.rootfs.diff_ids), "{base}");
        assert!(paths.iter().any(|path| path == "ws/code/train.py"), "{paths:?}");
    }
}

#[test]
#[ignore = "needs docker-registry, htpasswd, openssl and crane"]
fn a_real_registry_with_tls_and_a_password_takes_the_image() {
    let mut site = Site::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    sh(
        &site,
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2'
        $new -subj /CN=authority -keyout ca.key -out ca.crt
        $new -subj /CN=registry -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        htpasswd -Bbc users ada hunter2",
    );
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": site.path("storage")}},
        "http": {"addr": address, "tls": {"certificate": "tls.crt", "key": "tls.key"}},
        "auth": {"htpasswd": {"realm": "test", "path": "users"}},
    });
    let _server = Running::start(
        site.write("registry.yml", config.to_string()).tool("docker-registry").args(["serve", "registry.yml"]),
    );
    eventually("the registry's start", || TcpStream::connect(&address).ok());

    site.project.set("PODWRIGHT_REGISTRY", format!("{address}/app"));
    site.refusal().says("certificate").says("PODWRIGHT_CA_FILE");
    site.project.set("PODWRIGHT_CA_FILE", "ca.crt");
    site.refusal().says(&format!("docker login {address}"));
    site.project.set("PODWRIGHT_REGISTRY_USERNAME", "ada").set("PODWRIGHT_REGISTRY_PASSWORD", "hunter3");
    site.refusal().says("PODWRIGHT_REGISTRY_PASSWORD").never_says("hunter3");
    site.project.set("PODWRIGHT_REGISTRY_PASSWORD", "hunter2");
    assert_eq!(digest(site.run("build --json -v").never_says("hunter2")), Site::clean_digest());

    // Now with the files that other tools keep, and a base that is mounted.
    site.project.env.retain(|name, _| !name.starts_with("PODWRIGHT_"));
    site.write(format!("../home/.config/containers/certs.d/{address}/ca.crt"), site.read("ca.crt"));
    sh(&site, &format!("crane auth login {address} -u ada -p hunter2"));
    site.describe(&format!("{address}/app@{}", Site::clean_digest()), "dest: /opt/code", "");
    let summary = site.summary(&format!("build --registry {address}/second"));
    assert!(summary.uploaded() < 10_000);
    sh(&site, &format!("SSL_CERT_FILE=ca.crt crane validate --remote {}", summary.images("train")[0]));
}

#[test]
#[ignore = "needs crane and skopeo"]
fn crane_and_skopeo_push_to_and_pull_from_the_mock() {
    let login = || "ada:hunter2".to_owned();
    let bearer = Bearer { login: Some(login()), ..Bearer::default() };
    for (auth, quirks) in [
        (Auth::Open, Quirks { relative_locations: true, ..Quirks::default() }),
        (Auth::Basic(login()), Quirks { absolute_locations: true, ..Quirks::default() }),
        (Auth::Bearer(bearer), Quirks::default()),
    ] {
        let site = Site::new();
        site.write("code/weights", noise(0, 5 << 20)).write("extra.tar", layer(&["extra = text"]));
        let built = site.build();
        site.registry.set_auth(auth);
        site.registry.set_quirks(quirks);
        sh(
            &site,
            &format!(
                "crane auth login {{host}} -u ada -p hunter2
                crane validate --remote {{host}}/app@{built}
                crane copy {{host}}/app@{built} {{host}}/mounted:1
                crane append -b {{host}}/mounted:1 -f extra.tar -t {{host}}/appended:1
                crane index append -m {{host}}/appended:1 -t {{host}}/appended:index
                skopeo --insecure-policy copy --src-tls-verify=false docker://{{host}}/mounted:1 dir:pulled
                skopeo --insecure-policy copy --dest-tls-verify=false dir:pulled docker://{{host}}/copied:1
                skopeo --insecure-policy copy --dest-tls-verify=false --format v2s2 dir:pulled docker://{{host}}/docker:1"
            ),
        );
        assert_eq!(Pulled::from(&site.registry, "copied", &built).names(), ["train.py", "weights"]);
        assert_eq!(sh(&site, "crane ls {host}/appended"), "1\nindex");
        for base in ["appended:index", "docker:1"] {
            let image = site.describe(&format!("{{host}}/{base}"), "dest: /opt/code", "").build();
            sh(&site, &format!("crane validate --remote {{host}}/app@{image}"));
        }
    }
}

#[test]
fn the_mock_refuses_what_the_spec_forbids() {
    use std::io::{Read, Write};
    let site = Site::new();
    let status = |line: &str, body: &str| {
        let mut stream = TcpStream::connect(site.host()).unwrap();
        let headers = format!(
            "Host: mock\r\nConnection: close\r\nContent-Type: {OCI_MANIFEST}\r\nContent-Length: {}",
            body.len()
        );
        write!(stream, "{line} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply[9..12].to_owned()
    };
    let sound = Pulled::from(&site.registry, "base", "1").manifest;
    assert_eq!(status("PUT /v2/base/manifests/2", &sound.to_string()), "201");
    let unknown = podwright_registry_mock::digest_of(&gzip(b""));
    for (pointer, value) in [
        ("/layers/0/digest", json!(unknown)),
        ("/layers/0/size", json!(1)),
        ("/layers/0/mediaType", json!("application/vnd.docker.image.rootfs.diff.tar.gzip")),
        ("/layers", json!([])),
        ("/mediaType", json!(null)),
    ] {
        let mut manifest = sound.clone();
        *manifest.pointer_mut(pointer).unwrap() = value;
        assert_eq!(status("PUT /v2/base/manifests/2", &manifest.to_string()), "400", "{pointer}");
    }
    for line in [
        "PUT /v2/other/manifests/1",
        "PUT /v2/Base/manifests/1",
        "PUT /v2/base/manifests/.a",
        &format!("PUT /v2/base/manifests/{unknown}"),
    ] {
        assert_eq!(status(line, &sound.to_string()), "400", "{line}");
    }
    assert_eq!(status(&format!("POST /v2/base/blobs/uploads/?digest={unknown}"), "other bytes"), "400");
    assert_eq!(status(&format!("POST /v2/base/blobs/uploads/?mount={unknown}"), ""), "400");
    assert_eq!(status("GET /v2/base/manifests/1", ""), "404", "nothing is served that Accept does not name");
}
