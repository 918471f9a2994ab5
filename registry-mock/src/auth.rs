//! Basic and Bearer logins. A token is good only for the scopes that were asked for and granted.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::login::{Auth, Grant, Token};
use crate::message::{Answer, Call, Reply, require};
use crate::state::State;

fn has_login(call: &Call, login: &str) -> bool {
    call.header("authorization") == Some(&format!("Basic {}", BASE64_STANDARD.encode(login)))
}

fn bearer_token(call: &Call) -> &str {
    call.header("authorization").and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default()
}

pub(crate) fn admit(state: &mut State, call: &Call, repo: Option<&str>) -> Answer<()> {
    let is_read = matches!(call.method(), "GET" | "HEAD");
    let challenge = match &state.auth {
        Auth::Open => return Ok(()),
        Auth::Basic(login) if has_login(call, login) => return Ok(()),
        Auth::Basic(_) => "Basic realm=\"mock\"".to_owned(),
        Auth::Bearer(bearer) if bearer.open_reads && is_read => return Ok(()),
        Auth::Bearer(bearer) => {
            if let Some(token) = state.tokens.get_mut(bearer_token(call))
                && bearer.token_uses.is_none_or(|limit| token.uses < limit)
                && repo.is_none_or(|repo| token.allows(repo, if is_read { "pull" } else { "push" }))
            {
                token.uses += 1;
                return Ok(());
            }
            let realm = bearer.realm.clone().unwrap_or_else(|| format!("http://{}/token", state.address));
            let scope =
                repo.map(|repo| format!(",scope=\"repository:{repo}:{}\"", if is_read { "pull" } else { "pull,push" }));
            format!("Bearer realm=\"{realm}\",service=\"mock\"{}", scope.unwrap_or_default())
        }
    };
    Err(Reply::error(401, "UNAUTHORIZED", "authentication required").header("www-authenticate", challenge))
}

pub(crate) fn may_pull(state: &State, call: &Call, repo: &str) -> bool {
    !matches!(state.auth, Auth::Bearer(_))
        || state.tokens.get(bearer_token(call)).is_some_and(|token| token.allows(repo, "pull"))
}

pub(crate) fn issue_token(state: &mut State, call: &Call) -> Answer {
    let Auth::Bearer(bearer) = &state.auth else {
        return Err(Reply::error(404, "UNSUPPORTED", "this registry has no tokens"));
    };
    require(call.parameter("service").as_deref() == Some("mock"), 400, "UNSUPPORTED", "the service is missing")?;
    let is_exchange = call.method() == "POST";
    let is_known = if is_exchange {
        require(
            call.parameter("grant_type").as_deref() == Some("refresh_token"),
            404,
            "UNSUPPORTED",
            "unknown grant type",
        )?;
        require(call.parameter("client_id").is_some(), 400, "UNSUPPORTED", "the client_id is missing")?;
        bearer.identity_token.is_some() && call.parameter("refresh_token") == bearer.identity_token
    } else {
        bearer.login.as_ref().is_some_and(|login| has_login(call, login))
    };
    let is_trusted = is_known || (bearer.login.is_none() && bearer.identity_token.is_none());
    require(
        is_trusted || !(is_exchange || call.header("authorization").is_some()),
        401,
        "UNAUTHORIZED",
        "incorrect username or password",
    )?;

    let scopes = call.parameters("scope").join(" ");
    let scopes = scopes.split(' ').take(if bearer.first_scope_only { 1 } else { usize::MAX });
    let mut grants = Vec::new();
    for (repo, actions) in scopes.filter_map(|scope| scope.strip_prefix("repository:")?.split_once(':')) {
        for action in actions.split(',') {
            if is_trusted || (bearer.anonymous_pulls && action == "pull") {
                grants.push(Grant { repo: repo.to_owned(), action: action.to_owned() });
            }
        }
    }
    let name = format!("token-secret-{}", state.tokens.len());
    state.tokens.insert(name.clone(), Token { grants, uses: 0 });
    let field = if bearer.oauth_field || is_exchange { "access_token" } else { "token" };
    Ok(Reply::json(200, json!({field: name, "expires_in": 300})))
}
