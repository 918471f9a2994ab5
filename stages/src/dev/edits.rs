//! Finds the user's edits: by events, and now and then by looking, since a file system may lose events or send none.

use std::time::{Duration, SystemTime};

use notify::Event;
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::sources::{Change, Sources};
use super::watcher::Watcher;
use crate::dev_pass::Inputs;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// The pause after a look, as a multiple of the time that it took.
const PAUSE_FACTOR: u32 = 300;
const PAUSE_FACTOR_WITHOUT_EVENTS: u32 = 20;

pub(super) struct Edits {
    sources: Sources,
    watcher: Watcher,
    next_look: Instant,
    /// When the last pass began, until the next look.
    last_pass: Option<SystemTime>,
}

pub(super) enum Cue {
    Event(notify::Result<Event>),
    TimeToLook,
}

impl Edits {
    pub(super) fn new() -> Self {
        Self { sources: Sources::default(), watcher: Watcher::new(), next_look: Instant::now(), last_pass: None }
    }

    /// Why some edits are found only by looking.
    pub(super) fn fault(&self) -> Option<&str> {
        self.watcher.fault.as_deref()
    }

    pub(super) fn after_pass(&mut self, inputs: &Inputs, began: SystemTime, has_succeeded: bool) {
        block_in_place(|| {
            self.sources.learn(inputs, began, has_succeeded);
            if self.watcher.watch(&self.sources.folders) {
                self.last_pass = Some(began);
                self.next_look = Instant::now();
            }
        });
    }

    /// Can be dropped and called again, without losing an event.
    pub(super) async fn next_cue(&mut self) -> Cue {
        tokio::select! {
            biased;
            Some(event) = self.watcher.next_event() => Cue::Event(event),
            () = tokio::time::sleep_until(self.next_look) => Cue::TimeToLook,
        }
    }

    pub(super) async fn follow(&mut self, cue: Cue) -> Change {
        let Cue::Event(event) = cue else { return block_in_place(|| self.look()) };
        let heard = self.watcher.gather(event, &self.sources).await;
        if heard.has_gaps {
            self.watcher.start_again();
            return Change::NeedsPass;
        }
        block_in_place(|| self.sources.examine(&heard.touches))
    }

    fn look(&mut self) -> Change {
        let began = Instant::now();
        let follows_a_pass = self.last_pass.is_some();
        let touches = self.sources.look_for_changes(self.last_pass.take());
        let factor = if self.fault().is_some() { PAUSE_FACTOR_WITHOUT_EVENTS } else { PAUSE_FACTOR };
        self.next_look = Instant::now() + (began.elapsed() * factor).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let change = self.sources.examine(&touches);
        if !follows_a_pass && matches!(change, Change::NeedsPass) {
            self.watcher.start_again();
        }
        change
    }
}
