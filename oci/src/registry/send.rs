//! Sends a request to the registry: finds out whether it speaks TLS, and logs in when it asks.

use std::time::Instant;

use reqwest::{Method, StatusCode};
use url::Url;

use super::Remote;
use super::auth::TokenUse;
use super::exchange::Request;
use super::reply::Reply;
use crate::error::{Error, ErrorKind, Retry};

impl Remote {
    /// Sends to a path below the repository.
    pub(super) async fn send(&self, request: &Request<'_>, path: &str) -> Result<Reply, Error> {
        let mut root = self.root()?;
        if self.session.root.get().is_none() && root.scheme() == "http" {
            // This try carries no login, since the registry may turn out to speak TLS.
            let plain = self.exchange(request, self.url(&root, path)?, None).await;
            if may_need_tls(&plain) {
                root = self.root_with_scheme("https")?;
                match self.exchange(&Request::new(Method::HEAD), self.follow(&root, "v2/")?, None).await {
                    Ok(_) => {}
                    Err(error) if error.retry == Retry::Never => return Err(error),
                    Err(_) => return plain,
                }
            } else {
                let reply = plain?;
                _ = self.session.root.set(root.clone());
                if reply.status() != StatusCode::UNAUTHORIZED {
                    return Ok(reply);
                }
                self.session.note_challenge(reply.response.headers(), None).await;
            }
        }
        let root = self.session.root.get_or_init(|| root);
        Box::pin(self.send_to(request, self.url(root, path)?)).await
    }

    /// If the login is refused and there is a newer one, sends once more with that.
    pub(super) async fn send_to(&self, request: &Request<'_>, url: Url) -> Result<Reply, Error> {
        let began = Instant::now();
        let result = Box::pin(self.send_with_login(request, &url)).await;
        if is_refusal(request, &result) && Box::pin(self.renew_login(began)).await {
            return Box::pin(self.send_with_login(request, &url)).await;
        }
        result
    }

    /// Answers the registry's challenge, and gets a new token if one has expired.
    async fn send_with_login(&self, request: &Request<'_>, url: &Url) -> Result<Reply, Error> {
        let registry = self.root()?.origin();
        if url.origin() != registry {
            return self.exchange(request, url.clone(), None).await;
        }
        let authorization = Box::pin(self.authorization(request.mount_source, TokenUse::Shared)).await?;
        let mut reply = self.exchange(request, url.clone(), authorization).await?;
        // A shared token may expire while a request waits its turn, so the last try has one of its own.
        for token_use in [TokenUse::Shared, TokenUse::Private] {
            if reply.status() != StatusCode::UNAUTHORIZED || reply.response.url().origin() != registry {
                break;
            }
            self.session.note_challenge(reply.response.headers(), reply.authorization.as_ref()).await;
            let authorization = Box::pin(self.authorization(request.mount_source, token_use)).await?;
            // Repeating a wrong password could lock the account.
            if authorization == reply.authorization {
                break;
            }
            reply = self.exchange(request, url.clone(), authorization).await?;
        }
        Ok(reply)
    }
}

/// A server that expects TLS answers a plain request with 400, or closes the connection.
fn may_need_tls(plain: &Result<Reply, Error>) -> bool {
    match plain {
        Ok(reply) => reply.status() == StatusCode::BAD_REQUEST,
        Err(error) => error.retry == Retry::ManyTimes,
    }
}

fn is_refusal(request: &Request, result: &Result<Reply, Error>) -> bool {
    match result {
        Err(error) => error.kind == ErrorKind::LoginRefused,
        // ECR answers an expired login with 403. To a HEAD, Artifactory's 403 only says that something is missing.
        Ok(reply) if reply.status() == StatusCode::FORBIDDEN => request.method != Method::HEAD,
        Ok(reply) => reply.status() == StatusCode::UNAUTHORIZED,
    }
}
