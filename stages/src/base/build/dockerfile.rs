//! Finds what a Dockerfile reads, which is images and files, and rewrites it to build on exactly the resolved images.

use std::collections::{BTreeMap, BTreeSet};

use parse_dockerfile::{Flag, FromInstruction, Instruction, Source as CopySource, Span, Stage, UnescapedString};
use podwright_engine::Failure;
use podwright_oci::{BaseName, Platform};
use podwright_spec::Source;

use super::Parent;
use super::words::Expander;

pub(crate) struct Dockerfile {
    pub(super) settings: podwright_spec::Dockerfile,
    /// The same however an editor saved it.
    pub(super) text: String,
    /// The images that the target needs. The first is the one whose layers it begins with.
    pub(super) parents: Vec<Parent>,
    /// The paths and patterns that the target's stages read from the context.
    pub(super) sources: Vec<String>,
    /// Whether a `RUN` mounts files of the context, of a stage or of an image.
    pub(super) mounts_files: bool,
    /// The names in `args` that no `ARG` declares, and that engines do not read by themselves.
    pub(super) undeclared_args: Vec<String>,
    /// In the text's order.
    edits: Vec<Edit>,
}

struct Edit {
    span: Span,
    replacement: Replacement,
}

enum Replacement {
    /// A position among the parents.
    Parent(usize),
    /// A stage that `--from` names by its number, which changes when stages before it are removed.
    StageNumber(usize),
    /// A stage that the target does not need. Its lines stay, empty, so that the engine's line numbers are right.
    EmptyLines,
}

/// What `FROM` or `--from` names.
#[derive(Clone)]
enum Origin {
    Stage(usize),
    Image(Parent),
}

struct Reference {
    origin: Origin,
    span: Span,
    is_number: bool,
}

/// What one stage reads.
#[derive(Default)]
struct StageInputs {
    /// That of its `FROM` comes first.
    references: Vec<Reference>,
    sources: Vec<String>,
    mounts_files: bool,
}

impl Dockerfile {
    pub(super) fn read(settings: &podwright_spec::Dockerfile, platform: &Platform) -> Result<Self, Failure> {
        let source = Source::read(&settings.path)
            .map_err(|problems| Failure::misuse(problems.to_string(), "check the role's `dockerfile`"))?;
        Self::parse(settings, source.text.to_string(), platform)
    }

    fn parse(settings: &podwright_spec::Dockerfile, text: String, platform: &Platform) -> Result<Self, Failure> {
        let parsed = parse_dockerfile::parse(&text)
            .map_err(|error| Failure::misuse(format!("{}: {error}", settings.name), "correct the Dockerfile"))?;
        let escape = parsed.parser_directives.escape.as_ref().map_or('\\', |directive| directive.value.value);
        let mut reader = Reader {
            settings,
            text: &text,
            stages: parsed.stages().collect(),
            expander: Expander { variables: platform_arguments(platform), escape },
        };
        for argument in parsed.global_args() {
            reader.define(&argument.arguments.value, &argument.arguments.span)?;
        }
        let target = reader.target()?;
        let needed = reader.needed_stages(target)?;

        let mut parents = vec![reader.first_parent(target, &needed)];
        let (mut sources, mut edits) = (Vec::new(), Vec::new());
        for position in 0..reader.stages.len() {
            let Some(inputs) = needed.get(&position) else {
                edits.push(Edit { span: reader.span_of_stage(position), replacement: Replacement::EmptyLines });
                continue;
            };
            sources.extend(inputs.sources.iter().cloned());
            for Reference { origin, span, is_number } in &inputs.references {
                let replacement = match origin {
                    Origin::Stage(stage) if *is_number => Replacement::StageNumber(needed.range(..stage).count()),
                    Origin::Stage(_) => continue,
                    Origin::Image(parent) => Replacement::Parent(position_in(&mut parents, parent)),
                };
                edits.push(Edit { span: span.clone(), replacement });
            }
        }
        let mounts_files = needed.values().any(|inputs| inputs.mounts_files);
        let undeclared_args = undeclared_args(settings, &parsed.instructions);
        Ok(Self {
            settings: settings.clone(),
            text: text.clone(),
            parents,
            sources,
            mounts_files,
            undeclared_args,
            edits,
        })
    }

    /// The text for the engine. Its last stage is the target, and it knows the parents by these names.
    pub(super) fn with_parents_named(&self, names: &[String]) -> String {
        let mut result = String::new();
        let mut copied_up_to = 0;
        for Edit { span, replacement } in &self.edits {
            result += &self.text[copied_up_to..span.start];
            result += &match replacement {
                Replacement::Parent(position) => names[*position].clone(),
                Replacement::StageNumber(number) => number.to_string(),
                Replacement::EmptyLines => "\n".repeat(self.text[span.clone()].matches('\n').count()),
            };
            copied_up_to = span.end;
        }
        result + &self.text[copied_up_to..]
    }
}

fn undeclared_args(settings: &podwright_spec::Dockerfile, instructions: &[Instruction]) -> Vec<String> {
    let mut declared = BTreeSet::new();
    for instruction in instructions {
        let instruction =
            if let Instruction::Onbuild(trigger) = instruction { &trigger.instruction } else { instruction };
        if let Instruction::Arg(argument) = instruction {
            declared.extend(argument.arguments.value.split_whitespace().filter_map(|word| word.split('=').next()));
        }
    }
    let is_the_engines = |name: &str| {
        name.to_uppercase().ends_with("_PROXY") || name.starts_with("BUILDKIT_") || name == "SOURCE_DATE_EPOCH"
    };
    settings.args.keys().filter(|name| !declared.contains(name.as_str()) && !is_the_engines(name)).cloned().collect()
}

/// Adds the parent if it is new.
fn position_in(parents: &mut Vec<Parent>, parent: &Parent) -> usize {
    if let Some(position) = parents.iter().position(|known| known == parent) {
        return position;
    }
    parents.push(parent.clone());
    parents.len() - 1
}

/// The arguments that engines define by themselves.
fn platform_arguments(target: &Platform) -> BTreeMap<String, String> {
    let mut arguments = BTreeMap::new();
    for (prefix, platform) in [("TARGET", target.to_string()), ("BUILD", Platform::of_this_machine().to_string())] {
        let mut parts = platform.split('/');
        for suffix in ["OS", "ARCH", "VARIANT"] {
            arguments.insert(format!("{prefix}{suffix}"), parts.next().unwrap_or_default().to_owned());
        }
        arguments.insert(format!("{prefix}PLATFORM"), platform);
    }
    arguments
}

struct Reader<'a, 'text> {
    settings: &'a podwright_spec::Dockerfile,
    text: &'a str,
    stages: Vec<Stage<'text, 'a>>,
    expander: Expander,
}

impl Reader<'_, '_> {
    fn failure(&self, span: &Span, problem: &str, hint: &str) -> Failure {
        let line = self.text[..span.start].matches('\n').count() + 1;
        Failure::misuse(format!("{}:{line}: {problem}", self.settings.name), hint)
    }

    fn expand(&self, text: &str, span: &Span) -> Result<String, Failure> {
        self.expander
            .word(text)
            .map_err(|problem| self.failure(span, &problem, "write the value out, or set it in `args`"))
    }

    /// Takes in an `ARG` that stands before the first `FROM`.
    fn define(&mut self, definitions: &str, span: &Span) -> Result<(), Failure> {
        let words = self.expander.words(definitions);
        for word in words.map_err(|problem| self.failure(span, &problem, "write the value out, or set it in `args`"))? {
            let (name, default) = match word.split_once('=') {
                Some((name, default)) => (name, Some(default)),
                None => (word.as_str(), None),
            };
            if let Some(value) = self.settings.args.get(name).map(String::as_str).or(default) {
                self.expander.variables.insert(name.to_owned(), value.to_owned());
            }
        }
        Ok(())
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages.iter().position(|stage| stage_name(stage).is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }

    fn target(&self) -> Result<usize, Failure> {
        let Some(target) = &self.settings.target else { return Ok(self.stages.len() - 1) };
        self.stage_named(target).ok_or_else(|| {
            let names: Vec<&str> = self.stages.iter().filter_map(stage_name).collect();
            let hint = match names[..] {
                [] => "leave `target` out".to_owned(),
                _ => format!("set `target` to one of: {}", names.join(", ")),
            };
            Failure::misuse(format!("{} has no stage {target:?}", self.settings.name), hint)
        })
    }

    fn span_of_stage(&self, position: usize) -> Span {
        let start_of = |stage: &Stage| stage.from.from.span.start;
        start_of(&self.stages[position])..self.stages.get(position + 1).map_or(self.text.len(), start_of)
    }

    /// The target and all that it reads from, by position.
    fn needed_stages(&self, target: usize) -> Result<BTreeMap<usize, StageInputs>, Failure> {
        let mut needed = BTreeMap::new();
        let mut pending = BTreeSet::from([target]);
        // A stage reads only from earlier ones, so going backwards meets each once.
        while let Some(position) = pending.pop_last() {
            let mut inputs = StageInputs { references: vec![self.read_from(position)?], ..StageInputs::default() };
            for instruction in self.stages[position].instructions {
                self.read_instruction(instruction, position, &mut inputs)?;
            }
            for reference in &inputs.references {
                if let Origin::Stage(earlier) = reference.origin {
                    pending.insert(earlier);
                }
            }
            needed.insert(position, inputs);
        }
        Ok(needed)
    }

    /// Follows `FROM` from the target through other stages to an image.
    fn first_parent(&self, target: usize, needed: &BTreeMap<usize, StageInputs>) -> Parent {
        let mut position = target;
        loop {
            match &needed[&position].references[0].origin {
                Origin::Stage(earlier) => position = *earlier,
                Origin::Image(parent) => return parent.clone(),
            }
        }
    }

    fn read_from(&self, position: usize) -> Result<Reference, Failure> {
        let FromInstruction { image, options, .. } = self.stages[position].from;
        let name = self.expand(&image.value, &image.span)?;
        let origin = match self.stage_named(&name) {
            Some(stage) if stage < position => Origin::Stage(stage),
            _ => {
                let platform = match option(options, "platform") {
                    Some(value) => Some(self.expand(&value.value, &value.span)?),
                    None => None,
                };
                // The engine's name for the role's own platform needs no second lookup.
                let is_the_roles =
                    option(options, "platform").is_some_and(|value| value.value.contains("TARGETPLATFORM"));
                self.image(name, platform.filter(|platform| !platform.is_empty() && !is_the_roles), &image.span)?
            }
        };
        Ok(Reference { origin, span: image.span.clone(), is_number: false })
    }

    fn image(&self, name: String, platform: Option<String>, span: &Span) -> Result<Origin, Failure> {
        let hint = "an ARG before the first FROM gives an image's name its variables, and `args` sets them";
        match name.parse::<BaseName>() {
            Ok(_) => Ok(Origin::Image(Parent { name, platform })),
            Err(_) if name.is_empty() => Err(self.failure(span, "the image's name is empty", hint)),
            Err(problem) => Err(self.failure(span, &problem, hint)),
        }
    }

    fn read_instruction(
        &self,
        instruction: &Instruction,
        position: usize,
        inputs: &mut StageInputs,
    ) -> Result<(), Failure> {
        match instruction {
            Instruction::Add(add) => inputs.sources.extend(paths(&add.src).filter(|path| !is_remote(path))),
            Instruction::Copy(copy) => match option(&copy.options, "from") {
                Some(from) => inputs.references.push(self.read_origin(&from.value, from.span.clone(), position)?),
                None => inputs.sources.extend(paths(&copy.src)),
            },
            Instruction::Run(run) => {
                let mounts = run.options.iter().filter(|flag| flag.name.value == "mount");
                for mount in mounts.filter_map(|flag| flag.value.as_ref()) {
                    self.read_mount(&mount.value, &mount.span, position, inputs)?;
                }
            }
            // A later stage that builds on this one runs it.
            Instruction::Onbuild(trigger) => self.read_instruction(&trigger.instruction, position, inputs)?,
            _ => {}
        }
        Ok(())
    }

    /// `fields` is as `type=bind,from=tools,target=/tools`.
    fn read_mount(&self, fields: &str, span: &Span, position: usize, inputs: &mut StageInputs) -> Result<(), Failure> {
        let field = |key: &str| fields.split(',').find_map(|field| field.trim_matches('"').strip_prefix(key));
        let is_bind = field("type=").is_none_or(|kind| kind == "bind");
        inputs.mounts_files |= is_bind;
        if let Some(from) = field("from=") {
            let offset = self.text[span.clone()].find(&format!("from={from}"));
            let offset = offset.ok_or_else(|| self.failure(span, "cannot read this `from`", "write it on one line"))?;
            let start = span.start + offset + "from=".len();
            inputs.references.push(self.read_origin(from, start..start + from.len(), position)?);
        } else if is_bind {
            inputs.sources.push(field("source=").or_else(|| field("src=")).unwrap_or(".").to_owned());
        }
        Ok(())
    }

    /// The value of a `--from`: a stage's number, a stage's name, or an image.
    fn read_origin(&self, text: &str, span: Span, position: usize) -> Result<Reference, Failure> {
        let name = self.expand(text, &span)?;
        let number = name.parse::<usize>().ok();
        let origin = match number.or_else(|| self.stage_named(&name)) {
            Some(stage) if stage < position => Origin::Stage(stage),
            Some(_) => {
                let problem = format!("stage {name:?} does not come before this one");
                return Err(self.failure(&span, &problem, "move that stage up"));
            }
            None => self.image(name, None, &span)?,
        };
        Ok(Reference { origin, span, is_number: number.is_some() })
    }
}

fn stage_name<'a>(stage: &'a Stage) -> Option<&'a str> {
    stage.from.as_.as_ref().map(|(_keyword, name)| &*name.value)
}

fn option<'a>(flags: &'a [Flag], name: &str) -> Option<&'a UnescapedString<'a>> {
    flags.iter().find(|flag| flag.name.value == name)?.value.as_ref()
}

/// A here-document is part of the Dockerfile's own text.
fn paths(sources: &[CopySource]) -> impl Iterator<Item = String> {
    sources.iter().filter_map(|source| match source {
        CopySource::Path(path) => Some(path.value.to_string()),
        _ => None,
    })
}

fn is_remote(source: &str) -> bool {
    source.contains("://") || source.starts_with("git@")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, target: Option<&str>, args: &[(&str, &str)]) -> Result<Dockerfile, Failure> {
        let settings = podwright_spec::Dockerfile {
            name: "Dockerfile".to_owned(),
            path: Default::default(),
            context: Default::default(),
            target: target.map(str::to_owned),
            args: args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        };
        Dockerfile::parse(&settings, text.to_owned(), &Platform::parse("linux/arm64"))
    }

    fn parent_names(dockerfile: &Dockerfile) -> Vec<&str> {
        dockerfile.parents.iter().map(|parent| parent.name.as_str()).collect()
    }

    #[test]
    fn arguments_reach_the_names_of_images() {
        let text = "ARG CUDA=\"12.1\" OS\nARG BASE=cuda:${CUDA}-${OS:-ubuntu}\nfrom \\\n  $BASE-$TARGETARCH\n";
        assert_eq!(parent_names(&parse(text, None, &[]).unwrap()), ["cuda:12.1-ubuntu-arm64"]);
        let given = [("CUDA", "12.4"), ("OS", "rocky"), ("TARGETARCH", "undeclared")];
        assert_eq!(parent_names(&parse(text, None, &given).unwrap()), ["cuda:12.4-rocky-arm64"]);
    }

    #[test]
    fn an_argument_that_nothing_declares_is_noticed() {
        let given = ["CUDA", "CUDA_VERISON", "LATE", "OS", "https_proxy"].map(|name| (name, "1"));
        let dockerfile = parse("ARG CUDA=12 OS\nFROM a\narg \\\n  LATE\n", None, &given).unwrap();
        assert_eq!(dockerfile.undeclared_args, ["CUDA_VERISON"]);
    }

    #[test]
    fn only_what_the_target_needs_is_resolved_read_and_built() {
        let text = "FROM unused AS docs\nCOPY docs /docs\n\
            FROM --platform=linux/amd64 rust AS Tools\nCOPY Cargo.toml src/ /\n\
            FROM python AS common\nRUN --mount=type=cache,target=/c --mount=source=lock,target=/l <<END\nfrom os import path\nEND\n\
            FROM COMMON AS train\nCOPY --from=1 /a /a\nCOPY --from=uv:1 /uv /\nRUN --mount=from=rust,target=/r ls\nADD https://a.test/b data.tgz /\n\
            FROM train AS later\nCOPY . .\n";
        let dockerfile = parse(text, Some("train"), &[]).unwrap();
        assert_eq!(parent_names(&dockerfile), ["python", "rust", "uv:1", "rust"]);
        assert_eq!(dockerfile.parents[1].platform.as_deref(), Some("linux/amd64"));
        assert_eq!(dockerfile.sources, ["Cargo.toml", "src/", "lock", "data.tgz"]);
        let rewritten = "\n\nFROM --platform=linux/amd64 B AS Tools\nCOPY Cargo.toml src/ /\n\
            FROM A AS common\nRUN --mount=type=cache,target=/c --mount=source=lock,target=/l <<END\nfrom os import path\nEND\n\
            FROM COMMON AS train\nCOPY --from=0 /a /a\nCOPY --from=C /uv /\nRUN --mount=from=D,target=/r ls\nADD https://a.test/b data.tgz /\n\n\n";
        assert_eq!(dockerfile.with_parents_named(&["A", "B", "C", "D"].map(str::to_owned)), rewritten);
    }

    #[test]
    fn a_stage_may_have_the_name_of_its_image() {
        assert_eq!(parent_names(&parse("FROM python AS python\nFROM python\n", None, &[]).unwrap()), ["python"]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, target, message) in [
            ("ARG BASE\n\nFROM $BASE\n", None, "Dockerfile:3: the image's name is empty"),
            ("FROM a\nCOPY --from=7 a b\n", None, "Dockerfile:2: stage \"7\" does not come before"),
            ("FROM me:password@host.test/a\n", None, "Dockerfile:1: after `@`"),
            ("FROM a AS b\n", Some("c"), "has no stage \"c\""),
            ("RUN true\n", None, "line 1"),
            ("", None, "FROM"),
        ] {
            let failure = parse(text, target, &[]).err().unwrap();
            assert!(failure.message.contains(message) && failure.is_misuse, "{failure}");
        }
    }
}
