//! Work that several stages may ask for.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_engine::Failure;
use tokio::sync::OnceCell;

type Cell<V> = Arc<OnceCell<Result<V, Failure>>>;

/// Does the work for each key once, however many ask at the same time.
pub(crate) struct Once<K, V>(Mutex<HashMap<K, Cell<V>>>);

impl<K, V> Default for Once<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Once<K, V> {
    pub(crate) async fn get(&self, key: K, work: impl Future<Output = Result<V, Failure>>) -> Result<V, Failure> {
        let cell = Arc::clone(self.0.lock().entry(key).or_default());
        cell.get_or_init(|| work).await.clone()
    }
}
