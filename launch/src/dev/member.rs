//! What the caller knows of one warm rank while its stream is open. A cut forgets it all, and the agent tells it again.

use tokio::sync::mpsc;

use super::code::{Differences, ImagePath, ImageState, Item, ItemKind, ShapeCode, differences};
use super::link::Outgoing;
use super::protocol::{Program, ProgramState, Request, Welcome};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Program(ProgramState),
    /// An update is on its way.
    Updating,
    /// Its program is gone, and it has applied all that was sent.
    Ready,
}

pub(super) struct Member {
    pub step: Step,
    pub differences: Differences,
    pub address: Option<String>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
    program: Option<Program>,
}

impl Member {
    pub(super) fn new(
        welcome: Welcome,
        outgoing: mpsc::UnboundedSender<Outgoing>,
        image: &ImageState,
        code: &ShapeCode,
    ) -> Self {
        let mut differences = differences(image.items.iter(), &code.files);
        for (path, present) in welcome.changes {
            if present.as_ref() == code.files.get(&path).map(|shipped| &shipped.item) {
                differences.remove(&path);
            } else {
                differences.insert(path, present);
            }
        }
        Self { step: Step::Program(welcome.state), differences, address: welcome.address, outgoing, program: None }
    }

    pub(super) fn is_running(&self) -> bool {
        self.step == Step::Program(ProgramState::Running)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.step == Step::Ready && self.differences.is_empty()
    }

    /// `before` is what the rank should have had until now, which it may not have got yet.
    pub(super) fn note_changes(&mut self, before: &Differences) {
        for (path, item) in before {
            self.differences.entry(path.clone()).or_insert_with(|| item.clone());
        }
    }

    /// A path at which a fresh image would have its base's file again.
    pub(super) fn uncovered_base_file(&self, code: &ShapeCode) -> Option<&ImagePath> {
        let hides = |present: &Option<Item>| present.as_ref().is_some_and(|item| item.hides_base_file);
        let mut paths = self.differences.iter().filter(|(_, present)| hides(present)).map(|(path, _)| path);
        paths.find(|path| !code.files.contains_key(path))
    }

    pub(super) fn send(&self, request: Request) {
        _ = self.outgoing.send(Outgoing::Request(request));
    }

    pub(super) fn stop(&mut self) {
        self.send(Request::Stop);
        self.step = Step::Program(ProgramState::Stopped);
    }

    /// Stops the program, and sends the differences.
    pub(super) fn update(&mut self, code: &ShapeCode) {
        self.send(Request::Stop);
        let differences = std::mem::take(&mut self.differences);
        for (path, present) in differences.iter().rev() {
            if let Some(present) = present
                && code.files.get(path).is_none_or(|wanted| wanted.item.is_folder() != present.is_folder())
            {
                self.send(Request::Remove { path: path.clone(), was_folder: present.is_folder() });
            }
        }
        for (path, present) in differences {
            let Some(wanted) = code.files.get(&path).filter(|wanted| Some(&wanted.item) != present.as_ref()) else {
                continue;
            };
            self.send(Request::Put { path, item: wanted.item.clone() });
            if let ItemKind::File { size, .. } = wanted.item.kind {
                _ = self.outgoing.send(Outgoing::Contents { source: wanted.source.clone(), size });
            }
        }
        self.send(Request::Commit);
        self.step = Step::Updating;
    }

    pub(super) fn start(&mut self, program: Program, attempt: u32) {
        if self.program.as_ref() != Some(&program) {
            self.send(Request::Define(program.clone()));
            self.program = Some(program);
        }
        self.send(Request::Start { attempt });
        self.step = Step::Program(ProgramState::Running);
    }
}
