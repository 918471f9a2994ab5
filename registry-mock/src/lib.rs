//! An OCI registry for tests. It refuses what the distribution spec forbids, logs every request, and misbehaves on demand.
//!
//! It shares no code with the client that it tests, so that one mistake cannot hide on both sides.

mod api;
mod auth;
mod fault;
mod login;
mod manifest;
mod message;
mod state;
mod upload;

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use axum::serve::ListenerExt;
use serde_json::json;
use tokio::sync::oneshot;

pub use fault::Fault;
pub use login::{Auth, Bearer};
use state::State;
pub use state::{Logged, Quirks, digest_of};

/// Serves until it is dropped.
pub struct Registry {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Registry {
    /// On a free port of the loopback address.
    pub fn start() -> Self {
        Self::start_at("127.0.0.1:0").expect("a free port on loopback")
    }

    pub fn start_at(address: &str) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true))
        };
        let state = Arc::new(Mutex::new(State { address: address.to_string(), ..State::default() }));
        let router = axum::Router::new().fallback(api::serve).with_state(state.clone());
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            runtime.spawn(axum::serve(listener, router).into_future());
            _ = runtime.block_on(stopped);
        });
        Ok(Self { address, state, server: Some((stop, thread)) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    pub fn requests(&self) -> Vec<Logged> {
        self.state().log.clone()
    }

    pub fn clear_log(&self) {
        self.state().log.clear();
    }

    /// Returns the digest.
    pub fn put_blob(&self, repo: &str, bytes: &[u8]) -> String {
        self.state().add_blob(repo, bytes.to_vec().into())
    }

    /// Stores the bytes unchecked, so that a test can serve what no push could. Returns the digest.
    pub fn put_manifest(&self, repo: &str, tag: &str, media_type: &str, bytes: &[u8]) -> String {
        self.state().add_manifest(repo, tag, media_type, bytes.to_vec().into())
    }

    pub fn blob(&self, digest: &str) -> Option<Vec<u8>> {
        self.state().blobs.get(digest).map(|bytes| bytes.to_vec())
    }

    /// By tag or by digest.
    pub fn manifest(&self, repo: &str, reference: &str) -> Option<Vec<u8>> {
        Some(self.state().manifest(repo, reference)?.bytes.to_vec())
    }

    /// A minimal OCI image for a platform such as `linux/amd64`, from uncompressed tars. Returns the manifest's digest.
    pub fn put_image(&self, repo: &str, tag: &str, platform: &str, layers: &[Vec<u8>]) -> String {
        let describe = |media_type: &str, bytes: &[u8]| json!({"mediaType": media_type, "digest": self.put_blob(repo, bytes), "size": bytes.len()});
        let mut config = json!({
            "config": {"Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": layers.iter().map(|tar| digest_of(tar)).collect::<Vec<_>>()},
        });
        for (key, value) in ["os", "architecture", "variant"].into_iter().zip(platform.split('/')) {
            config[key] = value.into();
        }
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": manifest::OCI_MANIFEST,
            "config": describe("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes()),
            "layers": layers.iter().map(|tar| describe("application/vnd.oci.image.layer.v1.tar+gzip", &gzip(tar))).collect::<Vec<_>>(),
        });
        self.put_manifest(repo, tag, manifest::OCI_MANIFEST, manifest.to_string().as_bytes())
    }

    /// Removes the blob or manifest from one repository, as a clean-up policy would.
    pub fn remove(&self, repo: &str, digest: &str) {
        if let Some(repository) = self.state().repositories.get_mut(repo) {
            repository.blobs.remove(digest);
            repository.manifests.remove(digest);
            repository.tags.retain(|_, tagged| tagged != digest);
        }
    }

    pub fn set_quirks(&self, quirks: Quirks) {
        self.state().quirks = quirks;
    }

    pub fn set_auth(&self, auth: Auth) {
        self.state().auth = auth;
    }

    /// The next `times` requests that match meet the fault. `pattern` is a method or `*`, a space, and a part of the path.
    pub fn inject(&self, pattern: &str, times: usize, fault: Fault) {
        self.state().faults.add(pattern, times, fault);
    }

    /// Makes this share of all requests meet a temporary fault.
    pub fn fail_randomly(&self, share: f64, seed: u64) {
        self.state().faults.random = Some((share, fastrand::Rng::with_seed(seed)));
    }

    pub fn clear_faults(&self) {
        self.state().faults = Default::default();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("writing to memory")
}
