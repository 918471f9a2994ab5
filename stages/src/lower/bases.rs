//! Adds the stages that give a base: one that resolves each name, and one that builds steps or a Dockerfile.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use podwright_engine::{Failure, Graph, Handle, StageIndex};
use podwright_oci::{BaseName, Platform};
use podwright_spec::Builder;

use crate::base::{Base, BuildBase, Instructions, Resolve, platform_of};
use crate::context::Context;
use crate::lock_file::LockFile;

#[derive(Clone, PartialEq, Eq, Hash)]
struct WantedBase {
    base: podwright_spec::Base,
    platform: Option<String>,
}

struct AddedBase {
    /// Unique among the bases. Stages' ids are made of it.
    label: String,
    handle: Handle<Base>,
}

pub(super) struct BaseStages<'a> {
    context: &'a Arc<Context>,
    /// `None` if no image is made.
    lock: Option<LockFile>,
    added: HashMap<WantedBase, AddedBase>,
    labels: HashSet<String>,
}

impl<'a> BaseStages<'a> {
    pub(super) fn new(context: &'a Arc<Context>) -> Result<Self, Failure> {
        let request = &context.request;
        let mut lock = None;
        if context.makes_images() || request.locked {
            let file = LockFile::read(&request.workflow)?;
            if request.locked {
                file.require_all_pins(context)?;
            }
            lock = Some(file);
        }
        Ok(Self { context, lock, added: HashMap::new(), labels: HashSet::new() })
    }

    pub(super) fn label_of(&self, stage: StageIndex) -> Option<&str> {
        self.added.values().find(|added| added.handle.index() == stage).map(|added| added.label.as_str())
    }

    /// Adds its stages unless they are there.
    pub(super) fn add(
        &mut self,
        graph: &mut Graph,
        base: &podwright_spec::Base,
        platform: Option<&str>,
    ) -> Result<Handle<Base>, Failure> {
        let wanted = WantedBase { base: base.clone(), platform: platform.map(str::to_owned) };
        if let Some(known) = self.added.get(&wanted) {
            return Ok(known.handle.clone());
        }
        let label = self.new_label(&wanted);
        let handle = match Instructions::of(base, &platform_of(self.context, platform))? {
            Some(instructions) => self.add_build(graph, &label, &wanted, instructions)?,
            None => graph.add(format!("resolve:{label}"), [], self.resolve_stage(base.to_string(), platform)?),
        };
        self.added.insert(wanted, AddedBase { label, handle: handle.clone() });
        Ok(handle)
    }

    /// Bases that differ only in their steps or arguments are numbered.
    fn new_label(&mut self, wanted: &WantedBase) -> String {
        let name = match &wanted.platform {
            Some(platform) => format!("{} ({platform})", wanted.base),
            None => wanted.base.to_string(),
        };
        let mut label = name.clone();
        let mut number = 1;
        while !self.labels.insert(label.clone()) {
            number += 1;
            label = format!("{name} #{number}");
        }
        label
    }

    fn resolve_stage(&self, text: String, platform: Option<&str>) -> Result<Resolve, Failure> {
        let mut name: BaseName =
            text.parse().map_err(|problem: String| Failure::misuse(problem, "check the role's `image`"))?;
        if let (BaseName::Registry(reference), Some(lock)) = (&mut name, &self.lock) {
            reference.digest = lock.pinned(reference);
        }
        let mut workspaces = self.context.request.workflow.workspaces.values();
        Ok(Resolve {
            context: Arc::clone(self.context),
            text,
            name,
            wanted: platform.map(Platform::parse),
            preferred: platform_of(self.context, None),
            is_for_python: workspaces.any(|workspace| matches!(workspace.builder, Some(Builder::Python(_)))),
        })
    }

    fn add_build(
        &mut self,
        graph: &mut Graph,
        label: &str,
        wanted: &WantedBase,
        instructions: Instructions,
    ) -> Result<Handle<Base>, Failure> {
        let mut parents = Vec::new();
        for parent in instructions.parents() {
            let platform = parent.platform.as_deref().or(wanted.platform.as_deref());
            parents.push(self.add(graph, &podwright_spec::Base::Named(parent.name), platform)?);
        }
        let id = format!("build:base {label}");
        let after: Vec<StageIndex> = parents.iter().map(Handle::index).collect();
        let (context, name) = (Arc::clone(self.context), wanted.base.to_string());
        Ok(graph.add(id.clone(), after, BuildBase { context, id, name, instructions, parents }))
    }
}
