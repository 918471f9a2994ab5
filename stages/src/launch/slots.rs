//! Keeps a sweep to its `maxParallel`. Cells that were already running count first, and those that wait start in the
//! order of the matrix.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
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
    waiting: BTreeMap<usize, Waiter>,
    /// Cells with the same needs form a group. They become ready together, and then ask in any order.
    groups: HashMap<Vec<String>, usize>,
    /// For each group, the cells that may still ask for a slot. Later ones do not pass them.
    yet_to_ask: Vec<BTreeSet<usize>>,
    has_counted_live_cells: bool,
}

struct Waiter {
    group: usize,
    granted: oneshot::Sender<()>,
}

impl State {
    fn next_in_turn(&self) -> Option<usize> {
        let is_in_turn = |(position, waiter): &(&usize, &Waiter)| {
            self.yet_to_ask[waiter.group].first().is_none_or(|first| first > *position)
        };
        self.waiting.iter().find(is_in_turn).map(|(position, _)| *position)
    }
}

/// A cell's claim to a slot. Dropping it frees the slot, or leaves the queue.
pub(super) struct Ticket {
    slots: Arc<Slots>,
    name: String,
    position: usize,
    group: usize,
}

impl Slots {
    pub(super) fn new(limit: u32) -> Arc<Self> {
        Arc::new(Self { limit: limit as usize, state: Mutex::default() })
    }

    /// Every cell gets its ticket before any starts.
    pub(super) fn ticket(self: &Arc<Self>, name: &str, needs: &[String]) -> Ticket {
        let state = &mut *self.state.lock();
        let position = state.unfinished.len();
        state.unfinished.insert(name.to_owned(), position);
        let group = *state.groups.entry(needs.to_vec()).or_insert(state.yet_to_ask.len());
        state.yet_to_ask.resize_with(state.groups.len(), BTreeSet::new);
        state.yet_to_ask[group].insert(position);
        Ticket { slots: Arc::clone(self), name: name.to_owned(), position, group }
    }

    fn fill(&self, state: &mut State) {
        while state.holders.len() < self.limit
            && let Some(position) = state.next_in_turn()
        {
            if state.waiting.remove(&position).is_some_and(|waiter| waiter.granted.send(()).is_ok()) {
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

    /// For a cell that is running anyway, or that [`has_slot`](Self::has_slot).
    pub(super) fn take_slot_now(&self) {
        let mut state = self.slots.state.lock();
        state.holders.insert(self.position);
        state.yet_to_ask[self.group].remove(&self.position);
        self.slots.fill(&mut state);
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
            state.yet_to_ask[self.group].remove(&self.position);
            state.waiting.insert(self.position, Waiter { group: self.group, granted: sender });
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
        state.yet_to_ask[self.group].remove(&self.position);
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
        let [a, b, c, live] = ["a", "b", "c", "live"].map(|name| slots.ticket(name, &[]));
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
    fn a_cell_passes_only_earlier_cells_that_have_other_needs() {
        let slots = Slots::new(9);
        let _waits_for_a_job = slots.ticket("a", &["slow".to_owned()]);
        let [cached, b, c] = ["cached", "b", "c"].map(|name| slots.ticket(name, &[]));
        let mut c_waits = Box::pin(c.wait_for_slot());
        let mut b_waits = Box::pin(b.wait_for_slot());
        assert!((&mut c_waits).now_or_never().is_none() && (&mut b_waits).now_or_never().is_none());
        drop(cached);
        assert!(b_waits.now_or_never().is_some() && c_waits.now_or_never().is_some());
    }

    #[test]
    fn a_cell_keeps_its_earlier_runs_slot_only_within_the_limit() {
        let slots = Slots::new(1);
        let [a, b] = ["a", "b"].map(|name| slots.ticket(name, &[]));
        a.count_live_cells(&["a".to_owned(), "b".to_owned()]);
        assert!(!a.has_slot());
        assert!(a.wait_for_slot().now_or_never().is_none());
        assert!(b.has_slot());
    }
}
