//! Logging in as people already do, and keeping the login to the host that it is for.

use std::fs;

use podwright_registry_mock::{Auth, Bearer, Fault, Quirks, Registry};
use serde_json::{Value, json};

use crate::harness::{Output, eventually};
use crate::site::{Site, digest, requests};

const LOGIN: &str = "ada:pass:word-42";
const ENCODED: &str = "YWRhOnBhc3M6d29yZC00Mg==";
const IDENTITY: &str = "identity-secret";
const SECRETS: [&str; 6] = ["word-42", ENCODED, IDENTITY, "token-secret", "upload-secret", "signed-secret"];

fn bearer() -> Bearer {
    Bearer { login: Some(LOGIN.to_owned()), ..Bearer::default() }
}

fn guarded(auth: Auth) -> Site {
    let site = Site::new();
    site.registry.set_auth(auth);
    site
}

fn logged_in(auth: Auth) -> Site {
    let site = guarded(auth);
    site.write("../home/.docker/config.json", auths(&site.host()).to_string());
    site
}

fn auths(key: &str) -> Value {
    json!({"auths": {key: {"auth": ENCODED}}})
}

/// Builds with all requests traced, and looks for secrets in the output and the cache.
fn traced(site: &Site) -> Output {
    let output = SECRETS.iter().fold(site.run("build --json -v"), |output, secret| output.never_says(secret));
    let found = site
        .tool("grep")
        .arg("-rlF")
        .args(SECRETS.iter().flat_map(|secret| ["-e", secret]))
        .arg(site.cache())
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&found.stdout), "");
    output
}

#[track_caller]
fn gets_in(site: &Site) {
    assert_eq!(digest(traced(site).ok().says("PUT http")), Site::clean_digest());
}

fn with_helper(site: &mut Site, config: Value, script: &str) {
    site.write_program("../bin/docker-credential-test", format!("#!/bin/sh\n{script}\n"));
    site.write("../home/.docker/config.json", config.to_string());
    let path = format!("{}:{}", site.outside("bin").display(), site.env["PATH"]);
    site.project.set("PATH", path);
}

#[test]
fn each_of_dockers_and_podmans_files_is_read() {
    for (file, variable) in [
        ("home/.docker/config.json", None),
        ("home/.config/containers/auth.json", None),
        ("docker/config.json", Some(("DOCKER_CONFIG", "docker"))),
        ("run/containers/auth.json", Some(("XDG_RUNTIME_DIR", "run"))),
        ("config/containers/auth.json", Some(("XDG_CONFIG_HOME", "config"))),
        ("logins.json", Some(("REGISTRY_AUTH_FILE", "logins.json"))),
    ] {
        let mut site = guarded(Auth::Basic(LOGIN.to_owned()));
        site.write(site.outside(file), auths(&site.host()).to_string());
        if let Some((name, path)) = variable {
            let path = site.outside(path);
            site.project.set(name, path.display());
        }
        gets_in(&site);
    }
}

#[test]
fn the_variables_of_ci_systems_log_in() {
    for variables in [
        &[("PODWRIGHT_REGISTRY_USERNAME", "ada"), ("PODWRIGHT_REGISTRY_PASSWORD", "pass:word-42")][..],
        &[("CI_REGISTRY", "{host}"), ("CI_REGISTRY_USER", "ada"), ("CI_REGISTRY_PASSWORD", "pass:word-42")],
        &[("DOCKER_AUTH_CONFIG", &auths("https://{host}/v1/").to_string())],
    ] {
        let mut site = guarded(Auth::Bearer(bearer()));
        let host = site.host();
        for (name, value) in variables {
            site.project.set(name, value.replace("{host}", &host));
        }
        gets_in(&site);
    }
}

#[test]
fn the_longest_key_wins() {
    let site = guarded(Auth::Basic(LOGIN.to_owned()));
    let (host, right, wrong) = (site.host(), json!({"auth": ENCODED}), json!({"auth": "YTpi"}));
    let keys = json!({&host: wrong, format!("{host}/app"): right, format!("{host}/base"): right, format!("{host}/application"): wrong});
    site.write("../home/.config/containers/auth.json", json!({"auths": keys}).to_string());
    gets_in(&site);
}

#[test]
fn a_helper_is_asked_for_the_host_and_wins_over_a_stale_entry() {
    for is_store in [true, false] {
        let mut site = guarded(Auth::Bearer(bearer()));
        let host = site.host();
        let mut config = if is_store {
            json!({"credsStore": "test"})
        } else {
            json!({"credsStore": "other", "credHelpers": {&host: "test"}})
        };
        config["auths"] = json!({&host: {"auth": "YTpi"}});
        with_helper(
            &mut site,
            config,
            &format!(r#"[ "$1 $(cat)" = "get {host}" ] && echo '{{"Username":"ada","Secret":"pass:word-42"}}'"#),
        );
        gets_in(&site);
    }
}

#[test]
fn a_helper_that_fails_hangs_or_is_missing_is_named_without_its_output() {
    for (helper, script, cause) in [
        ("test", "echo word-42; echo word-42 >&2; exit 3", "failed"),
        ("test", "exec sleep 60", "in time"),
        ("absent", "", "cannot run"),
    ] {
        let mut site = guarded(Auth::Basic(LOGIN.to_owned()));
        with_helper(&mut site, json!({"credsStore": helper}), script);
        site.project.set("PODWRIGHT_REGISTRY_TIMEOUT", "2s");
        traced(&site).exits(1).says(&format!("docker-credential-{helper}")).says(cause);
    }
}

/// Builds with a helper that prints the file `password`. `expire` is called halfway, once the first job is pushed.
fn build_while_the_login_expires(auth: fn(&str) -> Auth, expire: impl FnOnce(&Site)) -> (Site, Output) {
    let mut site = guarded(auth("ada:first-secret"));
    let (go, password, calls) = (site.outside("go"), site.outside("password"), site.outside("calls"));
    site.write(&password, "first-secret");
    let script = format!(r#"echo >> {calls:?}; printf '{{"Username":"ada","Secret":"%s"}}' "$(cat {password:?})""#);
    with_helper(&mut site, json!({"credsStore": "test"}), &script);
    let wait = format!("until [ -e {go:?} ]; do sleep 0.05; done; for n in 1 2 3 4; do seq $n 300000 > o$n; done");
    let role =
        |workspace| json!({"roles": [{"name": "w", "image": "scratch", "workspaces": workspace, "command": "x"}]});
    let slow =
        json!({"path": "code", "script": {"command": wait, "outputs": ["o1", "o2", "o3", "o4"]}, "share": false});
    let workflow = json!({
        "version": 1,
        "name": "demo",
        "workspaces": {"code": {"path": "code"}, "slow": slow},
        "jobs": {"early": role("code"), "late": role("slow")},
    });
    let mut build = site.write("podwright.yaml", workflow.to_string()).spawn("build --json -v");
    eventually("the first push", || requests(&site.registry, "PUT", "manifests").pop());
    expire(&site);
    site.write(go, "");
    let output = build.finish().never_says("first-secret").never_says("second-secret");
    (site, output)
}

fn basic_login(login: &str) -> Auth {
    Auth::Basic(login.to_owned())
}

/// Each token is good for one request, so the token service is asked all the time.
fn bearer_login(login: &str) -> Auth {
    Auth::Bearer(Bearer { login: Some(login.to_owned()), token_uses: Some(1), ..Bearer::default() })
}

#[test]
fn a_helper_is_asked_again_when_its_login_has_expired() {
    for auth in [basic_login, bearer_login] {
        let (site, output) = build_while_the_login_expires(auth, |site| {
            site.write("../password", "second-secret");
            site.registry.set_auth(auth("ada:second-secret"));
        });
        assert_eq!(output.ok().summary().results("push"), ["ran", "ran"]);
        assert_eq!(site.read("../calls").lines().count(), 2, "requests that are refused together share one call");
    }
}

#[test]
fn a_helper_is_asked_again_after_the_403_that_ecr_gives_an_expired_login() {
    let (site, output) = build_while_the_login_expires(basic_login, |site| {
        let body = json!({"errors": [{"code": "DENIED", "message": "the token has expired"}]});
        site.registry.inject("HEAD /app/", usize::MAX, Fault::Status(403));
        site.registry.inject("POST /app/", 1, Fault::Reply(403, body.to_string()));
        site.registry.inject("PUT manifests", 1, Fault::Reply(403, body.to_string()));
        // Another password at each call, as some helpers give.
        let helper = "#!/bin/sh\nprintf '{\"Username\":\"ada\",\"Secret\":\"%s\"}' second-secret$$\n";
        site.write_program("../bin/docker-credential-test", helper);
        site.registry.set_auth(Auth::Open);
    });
    assert_eq!(output.ok().summary().results("push"), ["ran", "ran"]);
    assert_eq!(requests(&site.registry, "PUT", "manifests").last().unwrap().status, 201);
}

#[test]
fn an_expired_login_that_the_helper_cannot_renew_is_refused() {
    let (_site, output) =
        build_while_the_login_expires(basic_login, |site| site.registry.set_auth(basic_login("ada:second-secret")));
    assert_eq!(output.exits(1).says("docker login").summary().results("push"), ["ran", "failed"]);
}

#[test]
fn an_identity_token_is_exchanged() {
    let auth = || Auth::Bearer(Bearer { identity_token: Some(IDENTITY.to_owned()), ..Bearer::default() });
    let site = guarded(auth());
    site.write(
        "../home/.docker/config.json",
        json!({"auths": {site.host(): {"auth": "MDAwOg==", "identitytoken": IDENTITY}}}).to_string(),
    );
    gets_in(&site);
    let mut site = guarded(auth());
    with_helper(
        &mut site,
        json!({"credsStore": "test"}),
        &format!(r#"echo '{{"Username":"<token>","Secret":"{IDENTITY}"}}'"#),
    );
    gets_in(&site);
}

#[test]
fn token_services_are_taken_as_they_are() {
    gets_in(&logged_in(Auth::Bearer(Bearer { oauth_field: true, ..bearer() })));
    gets_in(&logged_in(Auth::Bearer(Bearer { open_reads: true, ..bearer() })));
    gets_in(&logged_in(Auth::Bearer(Bearer { first_scope_only: true, ..bearer() })));
}

#[test]
fn a_mount_asks_for_the_right_to_read_its_source() {
    let site = logged_in(Auth::Bearer(bearer()));
    gets_in(&site);
    assert!(
        requests(&site.registry, "POST", "uploads")
            .iter()
            .any(|request| request.query.contains("mount") && request.status == 201)
    );
}

#[test]
fn tokens_that_expire_halfway_are_renewed() {
    for uses in [1, 2, 5] {
        let site = logged_in(Auth::Bearer(Bearer { token_uses: Some(uses), ..bearer() }));
        for n in 0..40 {
            site.write(format!("code/part{n}/data"), crate::site::noise(n, 10_000));
        }
        assert_eq!(site.image().names().len(), 41);
    }
}

#[test]
fn a_public_base_needs_no_login_even_with_a_broken_config() {
    let (site, source, _) = Site::with_distant_base();
    source.set_auth(Auth::Bearer(Bearer { anonymous_pulls: true, ..bearer() }));
    site.write("../home/.docker/config.json", "{ not json");
    gets_in(&site);
}

#[test]
fn a_refusal_names_the_host_and_how_to_log_in() {
    for auth in
        [Auth::Basic("ada:other".to_owned()), Auth::Bearer(Bearer { login: Some("ada:other".to_owned()), ..bearer() })]
    {
        let site = logged_in(auth);
        traced(&site).exits(1).says(&format!("docker login {}", site.host())).says(".docker/config.json");
        assert!(
            site.registry.requests().iter().filter(|request| request.authorization.is_some()).count() <= 2,
            "a wrong password is not tried until the account locks"
        );
        fs::remove_file(site.outside("home/.docker/config.json")).unwrap();
        traced(&site).exits(1).says(&format!("docker login {}", site.host())).says("without a login");
    }
    traced(&guarded(Auth::Bearer(Bearer { anonymous_pulls: true, ..bearer() })))
        .exits(1)
        .says("PODWRIGHT_REGISTRY_PASSWORD");
}

#[test]
fn a_login_that_the_registry_echoes_is_hidden() {
    let site = logged_in(Auth::Basic(LOGIN.to_owned()));
    let body = json!({"errors": [{"code": "DENIED", "message": format!("\u{1b}[2J bad {LOGIN} in Basic {ENCODED}")}]});
    site.registry.inject("PUT manifests", usize::MAX, Fault::Reply(400, body.to_string()));
    traced(&site).exits(1).says("[hidden]").never_says("\u{1b}[2J");
}

#[test]
fn a_login_follows_no_redirect_or_location_to_another_host() {
    for auth in [Auth::Basic(LOGIN.to_owned()), Auth::Bearer(bearer())] {
        let site = logged_in(auth);
        site.registry.set_quirks(Quirks { storage_host: Some("localhost".to_owned()), ..Quirks::default() });
        gets_in(&site);
        let stored: Vec<_> =
            site.registry.requests().into_iter().filter(|request| request.path.starts_with("/storage")).collect();
        assert!(["GET", "PUT"].iter().all(|method| stored.iter().any(|request| request.method == *method)));
        assert!(stored.iter().all(|request| request.authorization.is_none()));
    }
}

#[test]
fn an_identity_token_follows_no_redirect_to_another_host() {
    let (site, other) = (guarded(Auth::Bearer(bearer())), Registry::start());
    site.write("../home/.docker/config.json", json!({"auths": {site.host(): {"identitytoken": IDENTITY}}}).to_string());
    site.registry.inject("POST /token", usize::MAX, Fault::Redirect(format!("http://{}/token", other.host())));
    traced(&site).exits(1).says("another host");
    assert!(other.requests().is_empty());
}

#[test]
fn the_targets_password_is_not_offered_to_the_bases_registry() {
    let (mut site, source, _) = Site::with_distant_base();
    source.set_auth(Auth::Basic(LOGIN.to_owned()));
    site.project.set("PODWRIGHT_REGISTRY_USERNAME", "ada").set("PODWRIGHT_REGISTRY_PASSWORD", "pass:word-42");
    traced(&site).exits(1).says(&format!("docker login {}", source.host()));
    assert!(source.requests().iter().all(|request| request.authorization.is_none()));
}

/// The same mock, under an address that does not count as loopback.
fn far_name(registry: &Registry) -> String {
    registry.host().replace("127.0.0.1", "0.0.0.0")
}

fn far_site() -> (Site, String) {
    let mut site = Site::new();
    let host = far_name(&site.registry);
    site.project.env.retain(|name, _| !name.to_lowercase().ends_with("_proxy"));
    site.project.set("PODWRIGHT_REGISTRY", format!("{host}/app"));
    (site, host)
}

#[test]
fn plain_http_beyond_loopback_must_be_asked_for() {
    let (mut site, host) = far_site();
    site.refusal().says(&format!("PODWRIGHT_INSECURE_REGISTRIES={host}"));
    assert!(site.registry.requests().iter().all(|request| !request.path.contains("/app/")));
    site.project.set("PODWRIGHT_INSECURE_REGISTRIES", host);
    gets_in(&site);
}

#[test]
fn a_password_goes_to_no_realm_without_tls() {
    let other = Registry::start();
    let site =
        logged_in(Auth::Bearer(Bearer { realm: Some(format!("http://{}/token", far_name(&other))), ..bearer() }));
    traced(&site).exits(1).says("without TLS");
    assert!(other.requests().is_empty());
}

#[test]
fn a_proxy_is_used_except_for_loopback_and_no_proxy() {
    // The mock also answers requests that are addressed to a proxy, as if it were the registry behind it.
    let ((mut site, host), proxy) = (far_site(), Registry::start());
    site.project
        .set("PODWRIGHT_INSECURE_REGISTRIES", host)
        .set("HTTP_PROXY", format!("http://{LOGIN}@{}", proxy.host()));
    gets_in(&site);
    assert!(
        proxy.manifest("app", Site::clean_digest()).is_some()
            && site.registry.manifest("app", Site::clean_digest()).is_none()
    );
    assert!(proxy.requests().iter().all(|request| !request.path.contains("/base/")));
    site.project.set("NO_PROXY", "0.0.0.0");
    site.builds_cleanly();
}
