//! One call of the program. A flag wins over its variable, and that over the workflow file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{Cluster, Machine};
use podwright_spec::{Backend, Options, Problems, Source, Workflow, suggest};
use podwright_stages::{Explain, check_image, check_repository};
use tokio_util::sync::CancellationToken;

use crate::arguments::Common;
use crate::terminal::{Terminal, Verbosity};

pub(crate) const FILE_NAMES: [&str; 3] = ["podwright.yaml", "podwright.yml", "podwright.json"];

/// What ends a command.
pub(crate) enum Fatal {
    Problems(Problems),
    Failures(Vec<Failure>),
}

impl From<Problems> for Fatal {
    fn from(problems: Problems) -> Self {
        Self::Problems(problems)
    }
}

impl From<Failure> for Fatal {
    fn from(failure: Failure) -> Self {
        Self::Failures(vec![failure])
    }
}

impl fmt::Display for Fatal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Problems(problems) => problems.fmt(out),
            Self::Failures(failures) => failures.iter().map(Failure::to_string).collect::<Vec<_>>().join("\n").fmt(out),
        }
    }
}

pub(crate) struct Invocation {
    flags: Common,
    pub environment: BTreeMap<String, String>,
    pub json: bool,
    pub terminal: Arc<Terminal>,
    pub interrupt: CancellationToken,
}

pub(crate) fn own_program() -> PathBuf {
    std::env::current_exe().unwrap_or_else(|_| "podwright".into())
}

fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(&path).unwrap_or_else(|_| path.as_ref().to_owned())
}

impl Invocation {
    pub(crate) fn new(flags: Common) -> Self {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let environment: BTreeMap<String, String> = variables.collect();
        let is_on = |name: &str| {
            environment
                .get(name)
                .is_some_and(|value| !matches!(&*value.to_lowercase(), "" | "0" | "false" | "no" | "off"))
        };
        let verbosity = match (flags.quiet, flags.verbose) {
            (_, true) => Verbosity::Verbose,
            (true, _) => Verbosity::Quiet,
            _ if is_on("PODWRIGHT_VERBOSE") => Verbosity::Verbose,
            _ if is_on("PODWRIGHT_QUIET") => Verbosity::Quiet,
            _ => Verbosity::Normal,
        };
        let json = flags.json || is_on("PODWRIGHT_JSON");
        Self { terminal: Terminal::new(verbosity, json), json, flags, environment, interrupt: CancellationToken::new() }
    }

    /// CI systems set a variable that has no value to the empty text.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn setting<'a>(&'a self, flag: &'a Option<String>, variable: &str, in_file: Option<&'a String>) -> Option<&'a str> {
        flag.as_deref().or_else(|| self.variable(variable)).or(in_file.map(String::as_str))
    }

    /// The workflow file, whether or not it exists.
    pub(crate) fn file(&self) -> PathBuf {
        let named =
            self.flags.file.clone().or_else(|| self.variable("PODWRIGHT_FILE").map(PathBuf::from)).unwrap_or_default();
        if !named.as_os_str().is_empty() && !named.is_dir() {
            return named;
        }
        FILE_NAMES
            .iter()
            .map(|name| named.join(name))
            .find(|path| path.exists())
            .unwrap_or_else(|| named.join(FILE_NAMES[0]))
    }

    pub(crate) fn load_options(params: Vec<(String, String)>) -> Options {
        Options { params, check_image, check_repository }
    }

    fn load(&self) -> Result<Workflow, Fatal> {
        let path = self.file();
        if !path.exists() {
            return Err(Failure::misuse(
                format!("there is no {}", path.display()),
                "`podwright init` writes one, and -f names another file",
            )
            .into());
        }
        let pairs = self
            .variable("PODWRIGHT_SET")
            .into_iter()
            .flat_map(str::lines)
            .chain(self.flags.set.iter().map(String::as_str));
        let param = |pair: &str| match pair.trim_start_matches('\u{feff}').split_once('=') {
            // A script saved on Windows leaves a `\r` on its last argument.
            Some((name, value)) => Ok((name.trim().to_owned(), value.trim_end_matches('\r').to_owned())),
            None => Err(Failure::misuse(
                format!("--set {pair:?} has no `=`"),
                "write --set NAME=VALUE, with no spaces around `=`",
            )),
        };
        Ok(podwright_spec::load(
            Source::read(&path)?,
            &Self::load_options(pairs.map(param).collect::<Result<_, _>>()?),
        )?)
    }

    pub(crate) fn workflow(&self) -> Result<Workflow, Fatal> {
        let workflow = self.load()?;
        self.terminal.warnings(&Problems { source: workflow.source.clone(), list: workflow.warnings.clone() });
        Ok(workflow)
    }

    /// Whether a workflow file is there or was named.
    pub(crate) fn expects_workflow(&self) -> bool {
        self.flags.file.is_some() || self.variable("PODWRIGHT_FILE").is_some() || self.file().exists()
    }

    /// For commands that need no workflow, but take their cluster from one that is there.
    pub(crate) fn workflow_if_any(&self) -> Option<Workflow> {
        let loaded = self.file().exists().then(|| self.load())?;
        loaded
            .inspect_err(|_| {
                self.terminal.warning(&format!(
                    "{} is not valid, so its backend and namespace are not used",
                    self.file().display()
                ))
            })
            .ok()
    }

    pub(crate) fn registry(&self, workflow: &Workflow) -> Result<Option<String>, Failure> {
        let registry = self
            .setting(&self.flags.registry, "PODWRIGHT_REGISTRY", workflow.registry.as_ref())
            .filter(|name| !name.is_empty());
        registry
            .map_or(Ok(()), check_repository)
            .map_err(|fault| Failure::misuse(fault, "name one repository, as ghcr.io/acme/project"))?;
        Ok(registry.map(str::to_owned))
    }

    /// `None` if nothing names one.
    pub(crate) fn named_backend(&self, workflow: Option<&Workflow>) -> Result<Option<Backend>, Failure> {
        let parse = |word: &str| {
            Backend::from_word(word).ok_or_else(|| {
                Failure::misuse(format!("PODWRIGHT_BACKEND is {word:?}"), suggest(word, Backend::WORDS.iter().copied()))
            })
        };
        match self.flags.backend {
            Some(backend) => Ok(Some(backend)),
            None => Ok(self
                .variable("PODWRIGHT_BACKEND")
                .map(parse)
                .transpose()?
                .or(workflow.and_then(|workflow| workflow.backend))),
        }
    }

    pub(crate) fn backend_kind(&self, workflow: &Workflow) -> Result<Backend, Failure> {
        Ok(self.named_backend(Some(workflow))?.unwrap_or(Backend::Local))
    }

    /// For commands about runs, where to name a namespace or a context is to ask for the cluster.
    pub(crate) fn runs_backend_kind(&self, workflow: Option<&Workflow>) -> Result<Backend, Failure> {
        let names_cluster = self.flags.namespace.is_some() || self.flags.context.is_some();
        Ok(self.named_backend(workflow)?.unwrap_or(if names_cluster { Backend::Kubernetes } else { Backend::Local }))
    }

    pub(crate) async fn backend(
        &self,
        kind: Backend,
        workflow: Option<&Workflow>,
    ) -> Result<Arc<dyn podwright_launch::Backend>, Failure> {
        if kind != Backend::Kubernetes {
            return Ok(Arc::new(self.machine()?));
        }
        let cluster = workflow.map(|workflow| &workflow.kubernetes);
        let context = self.setting(
            &self.flags.context,
            "PODWRIGHT_CONTEXT",
            cluster.and_then(|cluster| cluster.context.as_ref()),
        );
        let namespace = self.setting(
            &self.flags.namespace,
            "PODWRIGHT_NAMESPACE",
            cluster.and_then(|cluster| cluster.namespace.as_ref()),
        );
        Ok(Arc::new(Cluster::connect(context, namespace).await.explained()?))
    }

    pub(crate) fn machine(&self) -> Result<Machine, Failure> {
        Ok(Machine::new(self.state_dir()?, own_program(), self.environment.get("CUDA_VISIBLE_DEVICES").cloned()))
    }

    pub(crate) fn cache_dir(&self) -> Result<PathBuf, Failure> {
        let named = self.flags.cache_dir.clone().or_else(|| self.variable("PODWRIGHT_CACHE_DIR").map(PathBuf::from));
        named.map_or_else(|| self.user_folder("XDG_CACHE_HOME", ".cache"), |folder| Ok(absolute(folder)))
    }

    pub(crate) fn state_dir(&self) -> Result<PathBuf, Failure> {
        self.user_folder("XDG_STATE_HOME", ".local/state")
    }

    fn user_folder(&self, variable: &str, in_home: &str) -> Result<PathBuf, Failure> {
        let folder = self.variable(variable).map(absolute).or_else(|| Some(std::env::home_dir()?.join(in_home)));
        folder
            .map(|folder| folder.join("podwright"))
            .ok_or_else(|| Failure::misuse("there is no home folder", format!("set HOME or {variable}")))
    }
}
