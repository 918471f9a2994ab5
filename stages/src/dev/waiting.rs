//! What `dev` does between two passes: it hears of edits, keys and the gang, and decides what comes next.

use podwright_engine::Failure;
use podwright_launch::{GangActivity, GangEvent, RunRecord, RunState, Update, WarmEvent};
use tokio::time::Instant;

use super::shipped::place_edit;
use super::sources::Change;
use super::{Action, Developer};
use crate::explain::Explain;
use crate::launch::failure_of;

impl Developer<'_> {
    /// Meanwhile it sends the edits that need no pass.
    pub(super) async fn wait(&mut self) -> Action {
        let mut busy_until = Instant::now();
        loop {
            let is_idle = self.run.as_ref().is_none_or(|run| run.state().activity == GangActivity::Idle);
            let action = tokio::select! {
                biased;
                () = self.request.cancel.cancelled() => Some(Action::End(Vec::new())),
                Some(event) = async { Some(self.run.as_mut()?.next_event().await) } => self.after_event(event),
                Some(typed) = self.options.input.recv() => self.after_input(typed),
                cue = self.edits.next_cue() => {
                    let change = self.edits.follow(cue).await;
                    self.after_change(change)
                }
                () = tokio::time::sleep_until(busy_until + self.options.idle), if is_idle => {
                    let idle = humantime::format_duration(self.options.idle);
                    self.note(format!("nothing has run or changed for {idle}, so `dev` frees its places and ends"));
                    Some(Action::End(Vec::new()))
                }
            };
            if let Some(action) = action {
                return action;
            }
            if !is_idle {
                busy_until = Instant::now();
            }
        }
    }

    fn after_change(&self, change: Change) -> Option<Action> {
        let Change::Edits(files) = change else { return Some(Action::Build { restart: false }) };
        let mut edits = Vec::new();
        for (source, kind) in &files {
            let Some(placed) = place_edit(&self.layouts, source, kind) else {
                return Some(Action::Build { restart: false });
            };
            edits.extend(placed);
        }
        if let Some(run) = self.run.as_ref().filter(|_| !edits.is_empty()) {
            run.update(Update::Edits(edits));
        }
        None
    }

    fn after_input(&self, typed: Vec<u8>) -> Option<Action> {
        if let Some(run) = self.run.as_ref().filter(|_| self.options.terminal.is_some()) {
            if run.state().reads_terminal {
                run.update(Update::Input(typed));
                return None;
            }
            if run.state().activity == GangActivity::Starting {
                return None;
            }
        }
        typed.contains(&b'\n').then_some(Action::Build { restart: true })
    }

    fn after_event(&mut self, event: WarmEvent) -> Option<Action> {
        match event {
            WarmEvent::StateChanged => None,
            WarmEvent::Gang(GangEvent::Outdated) => Some(Action::Build { restart: false }),
            WarmEvent::Gang(GangEvent::NeedsReplacing { reason, needs_copies }) => {
                self.passes.needs_copies |= needs_copies;
                Some(Action::Replace { reason })
            }
            WarmEvent::Gang(GangEvent::Failed(error)) => {
                Some(Action::End(Err::<(), _>(error).explained().err().into_iter().collect()))
            }
            WarmEvent::Gang(GangEvent::TakenOver) => {
                self.run = None;
                self.note("another `dev` has taken up the ranks, so this one ends".to_owned());
                Some(Action::End(Vec::new()))
            }
            WarmEvent::Ended(result) => self.after_end(result.explained()),
        }
    }

    /// Ranks that an edit has kept from starting are launched again after the next.
    fn after_end(&mut self, result: Result<RunRecord, Failure>) -> Option<Action> {
        self.attempts = self.run.take().map_or(self.attempts, |run| run.state().attempt);
        self.layouts.clear();
        let failure = match result {
            Ok(record) if record.status.state() == RunState::Cancelled => {
                let message =
                    format!("run {} was cancelled, or was out of reach for longer than --idle", record.run.name);
                self.ended_run = Some(record);
                return Some(Action::End(vec![Failure::new(message, "`podwright dev` launches it again")]));
            }
            Ok(record) => failure_of(self.ended_run.insert(record), &self.options.launching.flags_to_find_runs),
            Err(failure) => Some(failure),
        };
        if self.attempts == 0 {
            return Some(Action::End(failure.into_iter().collect()));
        }
        self.show_and_wait(failure.into_iter().collect());
        None
    }
}
