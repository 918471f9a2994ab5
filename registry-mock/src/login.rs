//! The kinds of login that the registry can be set to ask for, and its tokens.

#[derive(Debug, Clone, Default)]
pub enum Auth {
    #[default]
    Open,
    /// `user:password`.
    Basic(String),
    Bearer(Bearer),
}

#[derive(Debug, Clone, Default)]
pub struct Bearer {
    /// `user:password`. With neither this nor an identity token, anyone gets any token.
    pub login: Option<String>,
    /// ACR: exchanged by POST.
    pub identity_token: Option<String>,
    pub anonymous_pulls: bool,
    /// A token expires after this many requests, whatever it promised. Counting keeps clocks out of tests.
    pub token_uses: Option<u32>,
    /// The token comes as `access_token`.
    pub oauth_field: bool,
    /// Only writes are challenged.
    pub open_reads: bool,
    pub first_scope_only: bool,
    /// Where tokens come from, if not from this registry.
    pub realm: Option<String>,
}

pub(crate) struct Token {
    pub(crate) grants: Vec<Grant>,
    pub(crate) uses: u32,
}

pub(crate) struct Grant {
    pub(crate) repo: String,
    pub(crate) action: String,
}

impl Token {
    pub(crate) fn allows(&self, repo: &str, action: &str) -> bool {
        self.grants.iter().any(|grant| grant.repo == repo && grant.action == action)
    }
}
