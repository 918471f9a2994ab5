//! Keeps a warm gang on the latest code. No program starts until every rank has stopped its last one and has all files.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::code::{Differences, FileEdit, ImageState, ShapeCode, differences, is_editor_file};
use super::link::{Link, LinkEvent, Outgoing, RankTerminal};
use super::member::{Member, Step};
use super::news::{GangActivity, GangEvent, GangState, Update};
use super::programs::programs;
use super::protocol::{ProgramState, Rejection, RejectionReason, Reply, Request, Welcome};
use crate::backend::Backend;
use crate::caller_variables::CallerVariables;
use crate::observer::Observer;
use crate::plan::JobPlan;
use crate::rank::{Fault, Millis, RankId, RankState, RankStatus};
use crate::record::RunRecord;

/// An attempt's end is told after its last lines, which come through the log.
const TELL_END_AFTER: Duration = Duration::from_millis(250);
const TELL_SLOW_RANK_AFTER: Duration = Duration::from_secs(3);
const HOW_TO_GO_ON: &str = "save a file, or press Enter, to run again";

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Restarting,
    /// A restart that cannot go on until the next update.
    Blocked,
    Running,
    /// `failed` is the first rank that did, with its exit code.
    Ending {
        failed: Option<(usize, i32)>,
    },
    Ended,
}

/// One instance of a rank.
struct Place {
    id: RankId,
    /// Dropping it ends the link.
    link: Option<futures::future::RemoteHandle<()>>,
    member: Option<Member>,
}

/// What the supervisor has seen.
pub(super) struct Sighting {
    pub record: RunRecord,
    pub ranks: Vec<RankStatus>,
}

pub(super) struct GangSetup {
    pub backend: Arc<dyn Backend>,
    pub observer: Arc<dyn Observer>,
    pub variables: CallerVariables,
    pub session: Millis,
    pub terminal: Option<RankTerminal>,
    pub plan: Arc<JobPlan>,
    /// By shape, as is `code`.
    pub images: Arc<Vec<ImageState>>,
    pub code: Vec<ShapeCode>,
    pub events: mpsc::UnboundedSender<GangEvent>,
    pub state: watch::Sender<GangState>,
}

struct WarmGang {
    setup: GangSetup,
    record: RunRecord,
    places: Vec<Place>,
    link_events: mpsc::UnboundedSender<(RankId, LinkEvent)>,
    attempt: u32,
    phase: Phase,
    /// When the phase's message is due.
    timer: Option<Instant>,
}

pub(super) async fn drive(
    setup: GangSetup,
    mut updates: mpsc::UnboundedReceiver<Update>,
    mut sightings: mpsc::UnboundedReceiver<Sighting>,
) {
    let Some(first) = sightings.recv().await else { return };
    let (link_events, mut from_links) = mpsc::unbounded_channel();
    let mut size = setup.terminal.as_ref().map(|terminal| terminal.size.clone());
    let attempt = setup.state.borrow().attempt;
    let record = first.record.clone();
    let mut gang =
        WarmGang { setup, record, places: Vec::new(), link_events, attempt, phase: Phase::Restarting, timer: None };
    gang.see(first);
    loop {
        tokio::select! {
            biased;
            Some(update) = updates.recv() => gang.take(update),
            Some(sighting) = sightings.recv() => gang.see(sighting),
            Some((id, event)) = from_links.recv() => gang.hear(id, event),
            Some(()) = async { size.as_mut()?.changed().await.ok() } => gang.resize_terminal(),
            () = tokio::time::sleep_until(gang.timer.unwrap_or_else(Instant::now)), if gang.timer.is_some() => gang.tell(),
            else => return,
        }
        gang.advance();
        gang.publish_state();
    }
}

impl WarmGang {
    fn shape_of(&self, rank: usize) -> usize {
        self.setup.plan.gang.ranks[rank].shape
    }

    fn label(&self, rank: usize) -> String {
        self.setup.plan.gang.label(rank)
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.places.iter().filter_map(|place| place.member.as_ref())
    }

    fn terminal_member(&self) -> Option<&Member> {
        self.places.get(self.setup.terminal.as_ref()?.rank)?.member.as_ref()
    }

    fn report(&mut self, event: GangEvent) {
        self.phase = Phase::Blocked;
        _ = self.setup.events.send(event);
    }

    fn restart(&mut self, reason: &str) {
        self.setup.observer.note(format!("attempt {}: {reason}", self.attempt + 1));
        self.phase = Phase::Restarting;
        self.timer = Some(Instant::now() + TELL_SLOW_RANK_AFTER);
    }

    fn take(&mut self, update: Update) {
        let mut changes: Vec<Differences> = self.setup.code.iter().map(|_| Differences::new()).collect();
        let mut other_reason = None;
        match update {
            Update::Input(bytes) => {
                if let Some(member) = self.terminal_member() {
                    member.send(Request::Input(bytes));
                }
                return;
            }
            Update::Edits(edits) => {
                for FileEdit { shape, path, kind } in edits {
                    if let Some(shipped) = self.setup.code[shape].files.get_mut(&path) {
                        changes[shape].insert(path, Some(shipped.item.clone()));
                        shipped.item.kind = kind;
                    }
                }
            }
            Update::Build { plan, code, restart } => {
                for (shape, old) in self.setup.code.iter().enumerate() {
                    let items = old.files.iter().map(|(path, shipped)| (path, &shipped.item));
                    changes[shape] = differences(items, &code[shape].files);
                }
                let mut shapes = plan.gang.shapes.iter().zip(&self.setup.plan.gang.shapes);
                if shapes.any(|(new, old)| new.settings != old.settings) {
                    other_reason = Some("a command or a variable changed");
                } else if restart {
                    other_reason = Some("restarting");
                }
                self.setup.plan = plan;
                self.setup.code = code;
            }
        }
        for (rank, place) in self.setup.plan.gang.ranks.iter().zip(&mut self.places) {
            if let Some(member) = &mut place.member {
                member.note_changes(&changes[rank.shape]);
            }
        }
        match describe_changes(&changes).as_deref().or(other_reason) {
            Some(reason) => self.restart(reason),
            None if self.phase == Phase::Blocked => self.phase = Phase::Restarting,
            None => {}
        }
    }

    fn see(&mut self, Sighting { record, ranks }: Sighting) {
        self.record = record;
        for rank in 0..self.setup.plan.gang.ranks.len() {
            let id = self.record.status.rank_id(rank);
            let place = Place { id, link: None, member: None };
            match self.places.get_mut(rank) {
                None => self.places.push(place),
                Some(old) if old.id != id => {
                    *old = place;
                    self.after_replacement(rank);
                }
                Some(_) => {}
            }
        }
        for status in ranks {
            let Some(place) = self.places.get_mut(status.id.rank).filter(|place| place.id == status.id) else {
                continue;
            };
            if status.state != RankState::Running || status.stopping.is_some() {
                *place = Place { id: status.id, link: None, member: None };
            } else if place.link.is_none() {
                let link = Link {
                    backend: Arc::clone(&self.setup.backend),
                    run: Arc::clone(&self.record.run),
                    id: status.id,
                    session: self.setup.session,
                    terminal: self.setup.terminal.clone(),
                    observer: Arc::clone(&self.setup.observer),
                    events: self.link_events.clone(),
                };
                let (task, handle) = futures::FutureExt::remote_handle(link.keep_open());
                tokio::spawn(task);
                place.link = Some(handle);
            }
        }
    }

    /// A program that took its whole container down would do so again, so it waits for an edit.
    fn after_replacement(&mut self, rank: usize) {
        let status = &self.record.status;
        let cause = status.helper_restarts.get(&rank).map(|restart| &restart.cause).or(status.causes.last());
        let is_own_doing = cause.is_some_and(|cause| matches!(cause.fault, Fault::OutOfMemory | Fault::StorageLimit));
        match self.phase {
            Phase::Restarting | Phase::Blocked => {}
            Phase::Ended if is_own_doing => {}
            _ if is_own_doing => {
                self.setup.observer.warn(format!("attempt {} failed; {HOW_TO_GO_ON}", self.attempt));
                self.phase = Phase::Ended;
            }
            _ => self.restart(&format!("{} is being replaced", self.label(rank))),
        }
    }

    fn hear(&mut self, id: RankId, event: LinkEvent) {
        let Some(place) = self.places.get_mut(id.rank).filter(|place| place.id == id && place.link.is_some()) else {
            return;
        };
        match (event, &mut place.member) {
            (LinkEvent::Connected { welcome, outgoing }, _) => self.welcome(id.rank, welcome, outgoing),
            (LinkEvent::Cut, member) => *member = None,
            (LinkEvent::Refused(error), _) => self.report(GangEvent::Failed(error)),
            (LinkEvent::Replied(Reply::TakenOver), _) => self.report(GangEvent::TakenOver),
            (LinkEvent::Replied(Reply::Ready), Some(member)) => member.step = Step::Ready,
            (LinkEvent::Replied(Reply::Rejected(rejection)), member) => {
                // Its next welcome says what it has.
                *member = None;
                self.after_rejection(id.rank, rejection);
            }
            (LinkEvent::Replied(Reply::Exited { attempt, code }), Some(member)) => {
                if attempt == self.attempt && member.is_running() {
                    member.step = Step::Program(ProgramState::Exited(code));
                }
            }
            (LinkEvent::Replied(_), _) => {}
        }
    }

    fn welcome(&mut self, rank: usize, welcome: Welcome, outgoing: mpsc::UnboundedSender<Outgoing>) {
        let has_missed_start = welcome.attempt != self.attempt;
        self.attempt = self.attempt.max(welcome.attempt);
        let shape = self.shape_of(rank);
        self.places[rank].member =
            Some(Member::new(welcome, outgoing, &self.setup.images[shape], &self.setup.code[shape]));
        self.resize_terminal();
        if has_missed_start && matches!(self.phase, Phase::Running | Phase::Ending { .. }) {
            self.restart(&format!("{} missed the last start", self.label(rank)));
        }
    }

    fn after_rejection(&mut self, rank: usize, Rejection { path, reason }: Rejection) {
        if self.phase == Phase::Blocked {
            return;
        }
        let label = self.label(rank);
        match reason {
            RejectionReason::Outdated => self.report(GangEvent::Outdated),
            RejectionReason::NotWritable => {
                let reason = format!("{label} may not write {path}");
                self.report(GangEvent::NeedsReplacing { reason, needs_copies: true });
            }
            RejectionReason::Other(error) => {
                self.setup.observer.warn(format!("{label} cannot write {path}: {error}; {HOW_TO_GO_ON}"));
                self.phase = Phase::Ended;
            }
        }
    }

    fn resize_terminal(&self) {
        if let (Some(terminal), Some(member)) = (&self.setup.terminal, self.terminal_member()) {
            let size = *terminal.size.borrow();
            member.send(Request::Resize { rows: size.rows, columns: size.columns });
        }
    }

    fn advance(&mut self) {
        match self.phase {
            Phase::Restarting => self.update_and_start(),
            Phase::Running => self.look_for_end(),
            Phase::Ended => self.stop_the_rest(),
            Phase::Blocked | Phase::Ending { .. } => {}
        }
    }

    fn update_and_start(&mut self) {
        for rank in 0..self.places.len() {
            let code = &self.setup.code[self.shape_of(rank)];
            let Some(member) = &mut self.places[rank].member else { continue };
            if let Some(path) = member.uncovered_base_file(code) {
                let reason = format!("the base has its own {path}");
                return self.report(GangEvent::NeedsReplacing { reason, needs_copies: false });
            }
            if member.step != Step::Updating && !member.is_ready() {
                member.update(code);
            }
        }
        if self.members().filter(|member| member.is_ready()).count() < self.places.len() {
            return;
        }
        let GangSetup { backend, plan, code, terminal, variables, .. } = &self.setup;
        let leader_address = self.members().next().and_then(|leader| leader.address.clone()).unwrap_or_default();
        let programs = match programs(&**backend, &self.record, plan, code, &leader_address, variables) {
            Ok(programs) => programs,
            Err(error) => return self.report(GangEvent::Failed(error)),
        };
        self.attempt += 1;
        for (place, mut program) in self.places.iter_mut().zip(programs) {
            program.has_terminal = terminal.as_ref().is_some_and(|terminal| terminal.rank == place.id.rank);
            if let Some(member) = &mut place.member {
                member.start(program, self.attempt);
            }
        }
        self.phase = Phase::Running;
        self.timer = None;
    }

    fn look_for_end(&mut self) {
        let mut failed = None;
        let mut have_all_succeeded = true;
        for (rank, place) in self.places.iter().enumerate() {
            match place.member.as_ref().map(|member| member.step) {
                Some(Step::Program(ProgramState::Exited(0))) => {}
                Some(Step::Program(ProgramState::Exited(code))) => failed = failed.or(Some((rank, code))),
                _ if self.setup.plan.gang.is_auxiliary(rank) => {}
                _ => have_all_succeeded = false,
            }
        }
        if failed.is_some() || have_all_succeeded {
            self.phase = Phase::Ending { failed };
            self.timer = Some(Instant::now() + TELL_END_AFTER);
        }
    }

    /// Peers would wait for ever for a rank that has failed. One that may be in a debugger is left alone.
    fn stop_the_rest(&mut self) {
        let with_terminal = self.setup.terminal.as_ref().map(|terminal| terminal.rank);
        for place in self.places.iter_mut().filter(|place| Some(place.id.rank) != with_terminal) {
            if let Some(member) = place.member.as_mut().filter(|member| member.is_running()) {
                member.stop();
            }
        }
    }

    fn tell(&mut self) {
        self.timer = None;
        let (observer, attempt) = (&self.setup.observer, self.attempt);
        match self.phase {
            Phase::Ending { failed: None } => {
                observer.note(format!("attempt {attempt} succeeded; {HOW_TO_GO_ON}"));
                self.phase = Phase::Ended;
            }
            Phase::Ending { failed: Some((rank, code)) } => {
                let label = self.label(rank);
                observer.warn(format!(
                    "attempt {attempt} failed: rank {rank} ({label}) exited with code {code}; {HOW_TO_GO_ON}"
                ));
                self.phase = Phase::Ended;
            }
            Phase::Restarting => {
                let is_slow = |place: &Place| place.member.as_ref().is_some_and(|member| member.step == Step::Updating);
                if let Some(rank) = self.places.iter().position(is_slow) {
                    let (label, grace) = (self.label(rank), self.setup.plan.gang.policy.stop_grace_seconds);
                    observer
                        .note(format!("waiting for {label} to stop (its `stopGrace` is {grace}s) and take its files"));
                }
            }
            Phase::Blocked | Phase::Running | Phase::Ended => {}
        }
    }

    fn publish_state(&self) {
        let activity = match self.phase {
            Phase::Restarting => GangActivity::Starting,
            Phase::Blocked | Phase::Ended if !self.members().any(Member::is_running) => GangActivity::Idle,
            _ => GangActivity::Running,
        };
        let reads_terminal = self.terminal_member().is_some_and(Member::is_running);
        let state = GangState { attempt: self.attempt, activity, reads_terminal };
        self.setup.state.send_if_modified(|old| std::mem::replace(old, state) != state);
    }
}

/// `None` if only an editor's own files have changed.
fn describe_changes(changes: &[Differences]) -> Option<String> {
    let mut paths: Vec<_> = changes.iter().flat_map(Differences::keys).collect();
    paths.retain(|path| !is_editor_file(path.as_path()));
    paths.sort();
    paths.dedup();
    Some(match paths[..] {
        [] => return None,
        [only] => format!("{only} changed"),
        [first, ..] => format!("{first} and {} more changed", paths.len() - 1),
    })
}
