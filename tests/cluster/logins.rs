//! The kubeconfigs that kubectl takes, and logins that end while a run lasts.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use axum::http::StatusCode;
use axum::routing::{get, post};
use serde_json::{Value, json};

use crate::harness::{OnCluster, Project, Running, eventually, shell, suite_setting};
use crate::{UNTIL_GO, go, rank_pods, script_job};

/// The test cluster's certificates and keys.
fn pki(file: &str) -> PathBuf {
    Path::new(&suite_setting("KUBECONFIG")).with_file_name("pki").join(file)
}

fn administrator() -> Value {
    json!({"client-certificate": pki("admin.crt"), "client-key": pki("admin.key")})
}

fn kubeconfig(server: Value, user: Value) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    })
}

/// A job that waits to be told to end, with a kubeconfig of its own. Its namespace has the account `tester`.
struct Site {
    cluster: OnCluster,
    server: Value,
}

impl Site {
    fn new() -> Self {
        let mut cluster = script_job(json!({}), json!({}), &format!("echo started; {UNTIL_GO}; echo ended"));
        let path = cluster.outside("kubeconfig");
        cluster.project.set("KUBECONFIG", path.display());
        cluster.project.env.retain(|name, _| !name.to_lowercase().ends_with("_proxy"));
        cluster.kubectl("create serviceaccount tester");
        cluster.kubectl(&format!(
            "create rolebinding tester --clusterrole cluster-admin --user tester --serviceaccount {}:tester",
            cluster.namespace
        ));
        let url = cluster.kubectl("config view -o jsonpath={..server}");
        Self { cluster, server: json!({"server": url, "certificate-authority": pki("ca.crt")}) }
    }

    fn log_in(&self, user: Value) {
        self.replace_file("kubeconfig", &kubeconfig(self.server.clone(), user).to_string());
    }

    fn replace_file(&self, name: &str, text: &str) {
        self.cluster.write("../draft", text);
        std::fs::rename(self.cluster.outside("draft"), self.cluster.outside(name)).unwrap();
    }

    /// A token that is valid until `revoke(name)`.
    fn token(&self, name: &str) -> String {
        self.cluster.kubectl(&format!("create secret generic {name}"));
        self.cluster.kubectl(&format!("create token tester --bound-object-kind Secret --bound-object-name {name}"))
    }

    fn revoke(&self, name: &str, token: &str) {
        self.cluster.kubectl(&format!("delete secret {name}"));
        self.replace_file("revoked", &kubeconfig(self.server.clone(), json!({"token": token})).to_string());
        // The server remembers a good token for some seconds.
        eventually("the token's end", || {
            thread::sleep(std::time::Duration::from_secs(2));
            let output = self.cluster.tool("kubectl").args(["--kubeconfig=../revoked", "get", "--raw=/api"]).output();
            (!output.unwrap().status.success()).then_some(())
        });
    }

    fn start_run(&self) -> Running {
        let mut running = self.cluster.spawn("run");
        running.wait_for("] started");
        running
    }

    fn end_rank(&self) {
        go(&self.cluster, &rank_pods(&self.cluster)[0]);
    }

    #[track_caller]
    fn assert_podwright_and_kubectl_work(&self) {
        self.cluster.run("status").ok();
        shell(self.cluster.tool("kubectl").args(["get", "pods", "--namespace", &self.cluster.namespace]));
    }
}

/// A user whose plugin prints the file `credential`, fails while the file `broken` exists, and counts its runs.
fn plugin_user(project: &Project) -> Value {
    let script =
        "#!/bin/sh\ncd \"$HOME/..\" && echo \"$KUBERNETES_EXEC_INFO\" >>runs && cat credential && test ! -e broken\n";
    project.write_program("../plugin", script);
    let version = "client.authentication.k8s.io/v1";
    json!({"exec": {"apiVersion": version, "command": "./plugin", "interactiveMode": "Never"}})
}

fn exec_credential(status: Value) -> String {
    json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}).to_string()
}

fn plugin_runs(project: &Project) -> usize {
    project.read("../runs").lines().count()
}

#[test]
fn a_login_that_fails_at_once_is_explained_and_no_secret_is_shown() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
    let mut project = Project::empty();
    let path = project.outside("kubeconfig");
    project.set("KUBECONFIG", format!("{}:{}", project.outside("missing").display(), path.display()));
    let plugin = plugin_user(&project);
    project.write("../credential", "token: [hunter2");
    let fails_with = |user: &Value, expected: &str| {
        project.write("../kubeconfig", kubeconfig(server.clone(), user.clone()).to_string());
        project.run("status --backend kubernetes").exits(2).says(expected).never_says("hunter2");
    };
    fails_with(&plugin, "printed no ExecCredential");
    project.write("../broken", "");
    fails_with(&plugin, "ended with exit status: 1");
    assert_eq!(plugin_runs(&project), 2);
    fails_with(&json!({"exec": {"command": "./absent", "args": ["hunter2"], "installHint": "Ask IT."}}), "Ask IT.");
    fails_with(&json!({"token": "hunter2\nhunter2"}), "line break");
    fails_with(&json!({"client-certificate-data": "hunter2!"}), "not base64");
    fails_with(&json!({"auth-provider": {"name": "oidc", "config": {"client-secret": "hunter2"}}}), "`refresh-token`");
    let command = json!({"cmd-path": project.outside("plugin"), "cmd-args": "hunter2"});
    fails_with(&json!({"auth-provider": {"name": "gcp", "config": command}}), "its auth provider failed");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_refused_token_is_replaced_by_the_kubeconfigs_new_one_whichever_context_is_current() {
    let site = Site::new();
    let (first, second) = (site.token("first"), site.token("second"));
    site.replace_file("token", &format!("{first}\n"));
    site.log_in(json!({"tokenFile": "token"}));
    let mut running = site.start_run();

    let mut config = kubeconfig(site.server.clone(), json!({"token": second}));
    config["current-context"] = json!("another");
    site.replace_file("kubeconfig", &config.to_string());
    site.revoke("first", &first);
    site.end_rank();
    running.finish().ok().says("] ended").never_says("keeps trying");
}

#[test]
#[ignore = "needs the test cluster"]
fn supervision_outlasts_a_failing_plugin_which_is_run_seldom_and_never_quoted() {
    let site = Site::new();
    let first = site.token("first");
    site.replace_file("credential", &exec_credential(json!({"token": first})));
    site.log_in(plugin_user(&site.cluster));
    let mut running = site.start_run();
    assert_eq!(plugin_runs(&site.cluster), 1);

    let second = site.token("second");
    site.replace_file("broken", "");
    site.replace_file("credential", &exec_credential(json!({"token": second})));
    site.revoke("first", &first);
    site.end_rank();
    running.wait_for("keeps trying");
    std::fs::remove_file(site.cluster.outside("broken")).unwrap();
    running.finish().ok().says("its login plugin failed").never_says(&first).never_says(&second);
    // Tries at 0, 1, 3, 7, 15, 31 and 63 s, and then one a minute.
    assert!(plugin_runs(&site.cluster) <= 10, "{}", plugin_runs(&site.cluster));
}

#[test]
#[ignore = "needs the test cluster"]
fn a_plugin_whose_token_is_about_to_expire_is_run_once() {
    let site = Site::new();
    let soon = shell(site.cluster.tool("date").args(["-u", "-d", "+55 seconds", "+%FT%TZ"]));
    site.replace_file(
        "credential",
        &exec_credential(json!({"token": site.token("only"), "expirationTimestamp": soon})),
    );
    let mut user = plugin_user(&site.cluster);
    user["exec"]["provideClusterInfo"] = json!(true);
    site.log_in(user);
    site.cluster.run("status").ok();
    let info: Value = serde_json::from_str(&site.cluster.read("../runs")).expect("one run's line");
    assert_eq!(
        (&info["spec"]["cluster"]["server"], &info["spec"]["interactive"]),
        (&site.server["server"], &json!(false))
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn a_plugin_is_run_again_once_its_token_has_expired() {
    let site = Site::new();
    let status = json!({"token": site.token("only"), "expirationTimestamp": "2020-01-01T00:00:00Z"});
    site.replace_file("credential", &exec_credential(status));
    site.log_in(plugin_user(&site.cluster));
    site.cluster.run("status").ok();
    assert!(plugin_runs(&site.cluster) >= 2);
}

#[test]
#[ignore = "needs the test cluster"]
fn an_x509_v1_client_certificate_is_taken_from_a_file_or_a_plugin() {
    let site = Site::new();
    let openssl = |line: &str| shell(site.cluster.tool("openssl").args(line.split(' ')));
    openssl("req -new -newkey rsa:2048 -nodes -keyout user.key -subj /CN=tester -out user.csr");
    let (authority, key) = (pki("ca.crt"), pki("ca.key"));
    openssl(&format!(
        "x509 -req -in user.csr -CA {} -CAkey {} -set_serial 7 -out user.crt",
        authority.display(),
        key.display()
    ));
    assert!(openssl("x509 -in user.crt -noout -text").contains("Version: 1 "));
    site.log_in(json!({"client-certificate": "project/user.crt", "client-key": "project/user.key"}));
    site.assert_podwright_and_kubectl_work();

    let status =
        json!({"clientCertificateData": site.cluster.read("user.crt"), "clientKeyData": site.cluster.read("user.key")});
    site.replace_file("credential", &exec_credential(status));
    site.log_in(plugin_user(&site.cluster));
    site.assert_podwright_and_kubectl_work();

    site.log_in(json!({"client-certificate": pki("admin.crt"), "client-key": "project/user.key"}));
    site.cluster.run("status").exits(2).says("does not belong to its client certificate");
}

/// The cluster knows no issuer, so the ID token is an account's.
#[test]
#[ignore = "needs the test cluster"]
fn an_oidc_login_is_renewed_and_its_new_tokens_are_saved() {
    let site = Site::new();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let issuer = format!("http://{}", listener.local_addr().unwrap());
    let discovery = json!({"token_endpoint": format!("{issuer}/token")}).to_string();
    let id_token = site.token("only");
    let tokens = Arc::new(Mutex::new(Some(json!({"id_token": id_token, "refresh_token": "second"}).to_string())));
    let trade = async move |form: String| match form.as_str() {
        "grant_type=refresh_token&refresh_token=first%2B&client_id=cli&client_secret=hunter2" => {
            tokens.lock().unwrap().take().ok_or(StatusCode::BAD_REQUEST)
        }
        _ => Err(StatusCode::UNAUTHORIZED),
    };
    let routes =
        axum::Router::new().route("/.well-known/openid-configuration", get(discovery)).route("/token", post(trade));
    runtime.spawn(async { axum::serve(listener, routes).await });
    let user = |id_token: &str, refresh_token: &str| {
        let config = json!({
            "idp-issuer-url": issuer, "client-id": "cli", "client-secret": "hunter2",
            "id-token": id_token, "refresh-token": refresh_token,
        });
        json!({"auth-provider": {"name": "oidc", "config": config}})
    };

    site.log_in(user("expired", "first+"));
    site.cluster.run("status").ok();
    assert_eq!(
        site.cluster.read("../kubeconfig"),
        kubeconfig(site.server.clone(), user(&id_token, "second")).to_string()
    );
    site.assert_podwright_and_kubectl_work();

    site.log_in(user("expired", "first+"));
    site.cluster.run("status").exits(1).says("its issuer answered 400").never_says("hunter2");
}

/// Serves SOCKS5 and HTTP's CONNECT. Whatever a client asks for, it reaches the test cluster.
struct Proxy {
    address: String,
    /// What clients have sent before their tunnels began.
    heard: Arc<Mutex<Vec<u8>>>,
}

impl Proxy {
    fn start(site: &Site) -> Self {
        let server = site.server["server"].as_str().unwrap().trim_start_matches("https://").to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), heard: Arc::default() };
        let heard = Arc::clone(&proxy.heard);
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                heard.lock().unwrap().extend(Self::greet(&mut client));
                let server = TcpStream::connect(&server).unwrap();
                for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
                {
                    thread::spawn(move || {
                        _ = io::copy(&mut from, &mut to);
                        _ = to.shutdown(Shutdown::Write);
                    });
                }
            }
        });
        proxy
    }

    /// Clients send each message in one write, and wait for its answer.
    fn greet(client: &mut TcpStream) -> Vec<u8> {
        let mut heard = Vec::new();
        let mut answer = |reply: &[u8]| {
            let mut message = [0; 1024];
            let length = client.read(&mut message).unwrap();
            heard.extend_from_slice(&message[..length]);
            let is_http = message.starts_with(b"CONNECT");
            client.write_all(if is_http { b"HTTP/1.1 200 OK\r\n\r\n" } else { reply }).unwrap();
            is_http
        };
        // SOCKS5: ask for a password, accept it, and report the connection.
        if !answer(&[5, 2]) {
            answer(&[1, 0]);
            answer(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
        }
        heard
    }

    fn take_heard(&self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut *self.heard.lock().unwrap())).into_owned()
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn a_socks5_proxy_is_used_with_its_password() {
    let mut site = Site::new();
    let proxy = Proxy::start(&site);
    site.server["proxy-url"] = json!(format!("socks5://me:p%40ss@{}", proxy.address));
    site.log_in(administrator());
    site.cluster.run("status").ok();
    assert!(proxy.take_heard().contains("\x02me\x04p@ss"));
    site.assert_podwright_and_kubectl_work();
}

#[test]
#[ignore = "needs the test cluster"]
fn no_proxy_may_end_with_a_comma() {
    let mut site = Site::new();
    let proxy = Proxy::start(&site);
    site.cluster.project.set("HTTPS_PROXY", format!("http://me:pass@{}", proxy.address)).set("NO_PROXY", "127.0.0.1,");
    site.log_in(administrator());
    site.assert_podwright_and_kubectl_work();
    assert_eq!(proxy.take_heard(), "");

    // A name that only the proxy knows.
    site.server["server"] = json!("https://cluster.invalid:6443");
    site.server["tls-server-name"] = json!("kubernetes.default.svc");
    site.log_in(administrator());
    site.cluster.run("status").ok();
    let heard = proxy.take_heard();
    assert!(heard.starts_with("CONNECT cluster.invalid:6443 ") && heard.contains("Basic bWU6cGFzcw=="), "{heard}");
    site.assert_podwright_and_kubectl_work();
}
