//! Reads a role and expands it into ranks.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use super::Scope;
use super::reader::{Fields, Reader};
use super::settings::{Draft, Patch};
use crate::base::Base;
use crate::model::{Builder, Entrypoint, Image, Job, Rank, Shape};
use crate::problem::Span;
use crate::yaml::{Node, Value};
use crate::{limits, schema, values};

/// The keys that a role shares with `defaults`.
#[derive(Default)]
pub(super) struct RoleSettings {
    /// `Some(None)` is a count with a fault.
    replicas: Option<Option<u32>>,
    helper: Option<bool>,
    patch: Patch,
}

impl RoleSettings {
    pub(super) fn read(reader: &mut Reader, fields: &Fields, scope: &Scope) -> Self {
        let replicas = |text: &str| match values::count(text)? {
            count if count <= limits::RANKS_IN_JOB => Ok(count),
            _ => Err(too_many_ranks()),
        };
        Self {
            replicas: fields.get("replicas").map(|node| reader.value(Some(node), replicas)),
            helper: reader.value(fields.get("helper"), values::boolean),
            patch: Patch::read(reader, fields, scope),
        }
    }
}

fn too_many_ranks() -> values::Fault {
    let message = format!("the job exceeds the limit of {} ranks", limits::RANKS_IN_JOB);
    values::Fault::new(message, "run more `processes` in each pod")
}

struct Override {
    indexes: Vec<RangeInclusive<u32>>,
    span: Span,
    patch: Patch,
}

pub(super) struct Role {
    pub name: String,
    pub span: Span,
    pub helper: bool,
    pub replicas: u32,
    restarts: u32,
    patch: Patch,
    nodes: Vec<String>,
    overrides: Vec<Override>,
}

impl Role {
    pub(super) fn read(reader: &mut Reader, node: &Node, defaults: &RoleSettings, scope: &Scope) -> Option<Self> {
        let fields = reader.fields(node, schema::ROLE, "a role");
        let name = reader.value(fields.get("name"), values::name);
        let own = RoleSettings::read(reader, &fields, scope);
        let nodes = reader.values(fields.get("nodes"), values::object_name);
        let listed = fields.get("nodes").map(|node| node.items().len().max(nodes.len()));
        let given = own.replicas.or(defaults.replicas);
        let replicas = given.flatten().or(listed.map(|count| count as u32)).unwrap_or(1);
        // A faulty count is reported once, and not again for each index and node.
        let is_count_valid = given != Some(None);
        let label = format!("role {:?} has {replicas} replica{}", name.as_deref().unwrap_or("?"), plural(replicas));

        if let Some(entry) = fields.entry("nodes") {
            if let Some(listed) = listed.filter(|&listed| is_count_valid && listed != replicas as usize) {
                reader.fault(
                    entry.key_span,
                    format!("{label}, but `nodes` lists {listed}"),
                    "name one node for each replica",
                );
            }
            if fields.get("node").is_some() {
                reader.fault(entry.key_span, "a role has `node` or `nodes`, not both", "keep one of them");
            }
        }
        let helper = own.helper.or(defaults.helper).unwrap_or(false);
        let restarts = match fields.get("restarts") {
            Some(Node { value: Value::Map(_), span }) => {
                let hint = "`failures` and `disruptions` go in the job's `restarts`, beside `roles`";
                reader.fault(*span, "a role's `restarts` is a number, and only a helper has one", hint);
                0
            }
            node => reader.value(node, values::count).unwrap_or(0),
        };
        if let Some(entry) = fields.entry("restarts").filter(|_| restarts > 0 && !helper) {
            let hint = "set `restarts` on the job, which restarts the whole gang; or add `helper: true`";
            reader.fault(entry.key_span, "only a helper can restart alone", hint);
        }
        let items = reader.items(fields.get("overrides"));
        if let Some(extra) = items.get(limits::OVERRIDES_IN_ROLE) {
            let message = format!("the role exceeds the limit of {} overrides", limits::OVERRIDES_IN_ROLE);
            reader.fault(extra.span, message, "cover many ranks with one, as `index: 0-99`");
            return None;
        }
        let parse_indexes = |text: &str| match values::index_range(text)? {
            range if *range.end() < replicas || !is_count_valid => Ok(range),
            range => {
                let hint = replicas.checked_sub(1).map(|last| format!("indexes run from 0 to {last}"));
                let message = format!("{label}, so there is no index {}", range.end());
                Err(values::Fault::new(message, hint.unwrap_or_else(|| "remove this override".to_owned())))
            }
        };
        let mut overrides = Vec::new();
        for node in items {
            let fields = reader.fields(node, schema::OVERRIDE, "an override");
            let span = fields.get("index").map_or(node.span, |index| index.span);
            if fields.get("index").is_some_and(|index| matches!(&index.value, Value::List(items) if items.is_empty())) {
                reader.fault(span, "this override names no rank", "write 0, \"1-2\" or [0, 2]");
            }
            if node.entries().len() == 1 {
                reader.warn(span, "this override sets nothing", "write its settings below `index`, in the same column");
            }
            let indexes = reader.values(fields.get("index"), parse_indexes);
            overrides.push(Override { indexes, span, patch: Patch::read(reader, &fields, scope) });
        }
        Some(Self {
            overrides,
            name: name?,
            span: fields.get("name")?.span,
            helper,
            restarts,
            patch: own.patch,
            replicas,
            nodes,
        })
    }

    /// Adds this role's ranks to the job.
    pub(super) fn expand(
        &self,
        reader: &mut Reader,
        defaults: &RoleSettings,
        scope: &Scope,
        job: &mut Job,
    ) -> Option<()> {
        if job.ranks.len() + self.replicas as usize > limits::RANKS_IN_JOB as usize {
            return reader.check(self.span, Err(too_many_ranks()));
        }
        let mut shapes: HashMap<Vec<u16>, usize> = HashMap::new();
        for (index, positions) in self.overrides_of_each_rank().into_iter().enumerate() {
            let overrides: Vec<&Override> =
                positions.iter().map(|&position| &self.overrides[usize::from(position)]).collect();
            let shape = match shapes.entry(positions) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let patches =
                        [&defaults.patch, &self.patch].into_iter().chain(overrides.iter().map(|over| &over.patch));
                    let span = overrides.last().map_or(self.span, |last| last.span);
                    job.shapes.push(self.shape(reader, patches, span, scope)?);
                    *new.insert(job.shapes.len() - 1)
                }
            };
            let node = self.node(index, &overrides, defaults);
            job.ranks.push(Rank {
                role: self.name.clone(),
                index: index as u32,
                helper: self.helper,
                restarts: self.restarts,
                node,
                shape,
            });
        }
        Some(())
    }

    /// For each replica, the positions of the overrides that apply to it.
    fn overrides_of_each_rank(&self) -> Vec<Vec<u16>> {
        let mut positions = vec![Vec::new(); self.replicas as usize];
        for (position, over) in self.overrides.iter().enumerate() {
            let mut ranges = over.indexes.clone();
            ranges.sort_by_key(|range| *range.start());
            // Ranges may overlap, and an override applies to a rank once.
            let mut covered = 0;
            for range in ranges {
                let end = range.end().saturating_add(1).min(self.replicas);
                for index in covered.max(*range.start())..end {
                    positions[index as usize].push(position as u16);
                }
                covered = covered.max(end);
            }
        }
        positions
    }

    /// The last override that sets it wins, then `nodes`, the role's `node`, and that of `defaults`.
    fn node(&self, index: usize, overrides: &[&Override], defaults: &RoleSettings) -> Option<String> {
        if let Some(node) = overrides.iter().rev().find_map(|over| over.patch.node.as_ref()) {
            return node.clone();
        }
        if let Some(node) = self.nodes.get(index) {
            return Some(node.clone());
        }
        self.patch.node.as_ref().or(defaults.patch.node.as_ref())?.clone()
    }

    fn shape<'a>(
        &self,
        reader: &mut Reader,
        patches: impl Iterator<Item = &'a Patch>,
        span: Span,
        scope: &Scope,
    ) -> Option<Shape> {
        let mut draft = Draft::default();
        draft.settings.slurm.clone_from(&scope.slurm.options);
        for patch in patches {
            patch.apply(&mut draft);
        }
        reader.count_size(draft.size(), span)?;
        let mut settings = draft.settings;
        settings.processes = draft.processes.unwrap_or(1);
        settings.keeps_entrypoint = draft.entrypoint == Some(Entrypoint::Image);
        let mut workspaces = draft.workspaces.unwrap_or_default();
        let mut seen = HashSet::new();
        workspaces.retain(|name| seen.insert(name.clone()));
        let used = || workspaces.iter().filter_map(|name| scope.workspaces.get(name)?.as_ref());

        let first_dest = used().next().map(|workspace| workspace.dest.as_str());
        settings.working_dir = match settings.working_dir {
            Some(inner) if !inner.starts_with('/') => {
                Some(format!("{}/{inner}", first_dest.unwrap_or("").trim_end_matches('/')))
            }
            other => other.or(first_dest.map(str::to_owned)),
        };
        if draft.image.is_none() {
            let hint = "give it an `image` to build on, here or in `defaults`; `scratch` is the empty one";
            reader.fault(self.span, format!("role {:?} has no image", self.name), hint);
        }
        if matches!(&draft.image, Some(Base::Named(name)) if name == "scratch") && settings.command.is_none() {
            reader.fault(
                span,
                format!("role {:?} has no command, and `scratch` has none", self.name),
                "give it a `command`",
            );
        }
        for workspace in used() {
            let variable = match workspace.builder {
                Some(Builder::Python(_)) => "PYTHONPATH",
                Some(Builder::Cargo(_) | Builder::Nix(_)) => "PATH",
                _ => continue,
            };
            let is_set = settings.env.contains_key(variable) || settings.pass_env.contains(variable);
            if is_set {
                let message =
                    format!("this role's {variable} replaces the one that leads to workspace {:?}", workspace.name);
                let hint = format!("extend it in the command instead: `{variable}=DIR:${variable} program`");
                reader.warn(span, message, hint);
            }
        }
        let image = Image { base: draft.image.unwrap_or_default(), platform: draft.platform, workspaces };
        Some(Shape { image, settings, image_arguments: Vec::new(), span })
    }
}

fn plural(count: u32) -> &'static str {
    if count == 1 { "" } else { "s" }
}
