//! Keeps a sweep to its `maxParallel`. Cells that were already running count first, and those that wait start in the
//! order of the matrix.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(super) struct Slots {
    limit: usize,
    state: Mutex<State>,
}

/// Cells are known by their positions in the matrix.
#[derive(Default)]
struct State {
    /// The cells whose stages have not ended, by name.
    unfinished: HashMap<String, usize>,
    holders: HashSet<usize>,
    waiting: BTreeMap<usize, oneshot::Sender<()>>,
    has_counted_live_cells: bool,
}

/// A cell's claim to a slot. Dropping it frees the slot, or leaves the queue.
pub(super) struct Ticket {
    slots: Arc<Slots>,
    name: String,
    position: usize,
}

impl Slots {
    pub(super) fn new(limit: u32) -> Arc<Self> {
        Arc::new(Self { limit: limit as usize, state: Mutex::default() })
    }

    /// Every cell gets its ticket before any starts.
    pub(super) fn ticket(self: &Arc<Self>, name: &str) -> Ticket {
        let mut state = self.state.lock();
        let position = state.unfinished.len();
        state.unfinished.insert(name.to_owned(), position);
        Ticket { slots: Arc::clone(self), name: name.to_owned(), position }
    }

    fn fill(&self, state: &mut State) {
        while state.holders.len() < self.limit
            && let Some((position, waiter)) = state.waiting.pop_first()
        {
            if waiter.send(()).is_ok() {
                state.holders.insert(position);
            }
        }
    }
}

impl Ticket {
    /// Gives a slot to each of these cells, before its own stage has come far enough to ask. Only the first call counts.
    /// A live cell that has no ticket gets none, since nothing here would learn of its end.
    pub(super) fn count_live_cells(&self, names: &[String]) {
        let state = &mut *self.slots.state.lock();
        if !state.has_counted_live_cells {
            state.has_counted_live_cells = true;
            state.holders.extend(names.iter().filter_map(|name| state.unfinished.get(name)));
        }
    }

    /// For a cell that is running anyway.
    pub(super) fn take_slot_now(&self) {
        self.slots.state.lock().holders.insert(self.position);
    }

    /// Whether the cell has a slot from its earlier run, and the sweep is within its limit.
    pub(super) fn has_slot(&self) -> bool {
        let state = self.slots.state.lock();
        state.holders.contains(&self.position) && state.holders.len() <= self.slots.limit
    }

    pub(super) async fn wait_for_slot(&self) {
        let (sender, granted) = oneshot::channel();
        {
            let mut state = self.slots.state.lock();
            state.holders.remove(&self.position);
            state.waiting.insert(self.position, sender);
            self.slots.fill(&mut state);
        }
        _ = granted.await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        state.unfinished.remove(&self.name);
        state.holders.remove(&self.position);
        state.waiting.remove(&self.position);
        self.slots.fill(&mut state);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn live_cells_count_before_they_ask_and_the_queue_keeps_the_order_of_the_matrix() {
        let slots = Slots::new(2);
        let [a, b, c, live] = ["a", "b", "c", "live"].map(|name| slots.ticket(name));
        a.count_live_cells(&["live".to_owned(), "of another sweep".to_owned()]);
        assert!(a.wait_for_slot().now_or_never().is_some());

        let mut c_waits = Box::pin(c.wait_for_slot());
        let mut b_waits = Box::pin(b.wait_for_slot());
        assert!((&mut c_waits).now_or_never().is_none());
        assert!((&mut b_waits).now_or_never().is_none());
        drop(live);
        assert!((&mut c_waits).now_or_never().is_none());
        assert!(b_waits.now_or_never().is_some());
        drop(a);
        assert!(c_waits.now_or_never().is_some());
    }

    #[test]
    fn a_cell_keeps_its_earlier_runs_slot_only_within_the_limit() {
        let slots = Slots::new(1);
        let [a, b] = ["a", "b"].map(|name| slots.ticket(name));
        a.count_live_cells(&["a".to_owned(), "b".to_owned()]);
        assert!(!a.has_slot());
        assert!(a.wait_for_slot().now_or_never().is_none());
        assert!(b.has_slot());
    }
}
