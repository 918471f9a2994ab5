//! One call of the program. A flag wins over its variable, and that over the workflow file.

mod own_image;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{BackendSettings, RunRecord, capabilities, connect};
use podwright_spec::{Backend, MatrixKey, Options, Problems, RunLocation, Setting, Source, Workflow, suggest};
use podwright_stages::{Explain, ProgramSearch, check_image, check_repository, failure_of};
use tokio_util::sync::CancellationToken;

use crate::arguments::{Common, CommonFlag};
use crate::fatal::Fatal;
use crate::terminal::{Terminal, Verbosity};

pub(crate) const FILE_NAMES: [&str; 3] = ["podwright.yaml", "podwright.yml", "podwright.json"];

#[derive(Clone)]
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

fn parse_param(pair: &str) -> Result<(String, String), Failure> {
    let Some((name, value)) = pair.trim_start_matches('\u{feff}').split_once('=') else {
        let hint = "write --set NAME=VALUE, with no spaces around `=`";
        return Err(Failure::misuse(format!("--set {pair:?} has no `=`"), hint));
    };
    // A script saved on Windows leaves a `\r` on its last argument.
    Ok((name.trim().to_owned(), value.trim_end_matches('\r').to_owned()))
}

fn parse_matrix_key(text: &str) -> Result<MatrixKey, Failure> {
    let refuse = |fault: &str| {
        Failure::misuse(format!("--matrix {text:?} {fault}"), "write --matrix KEY=VALUE,VALUE, as lr=0.1,0.03")
    };
    let (name, list) = text.trim_start_matches('\u{feff}').split_once('=').ok_or_else(|| refuse("has no `=`"))?;
    if list.trim().starts_with('[') && list.trim().ends_with(']') {
        return Err(refuse("has its values in brackets"));
    }
    let mut values = Vec::new();
    let mut seen = HashSet::new();
    for value in list.split(',').map(str::trim) {
        if value.is_empty() {
            return Err(refuse("has an empty value"));
        }
        if !seen.insert(value) {
            return Err(refuse(&format!("has the value {value:?} twice")));
        }
        values.push(value.to_owned());
    }
    Ok(MatrixKey { name: name.trim().to_owned(), values })
}

/// Whoever repeats the flag for one key expects both values to be swept.
fn check_each_key_once(flags: &[MatrixKey]) -> Result<(), Failure> {
    let mut seen = HashSet::new();
    let Some(MatrixKey { name, .. }) = flags.iter().find(|key| !seen.insert(&key.name)) else { return Ok(()) };
    let hint = format!("give all its values in one flag: --matrix {name}=VALUE,VALUE");
    Err(Failure::misuse(format!("--matrix names `{name}` twice"), hint))
}

/// A setting of the file that no flag or variable replaces. To go on without it would be to look in the wrong place.
fn required<T: Clone>(setting: &Setting<T>, flag: CommonFlag) -> Result<Option<T>, Failure> {
    required_or(setting, &format!("pass {}", flag.name()))
}

fn required_or<T: Clone>(setting: &Setting<T>, remedy: &str) -> Result<Option<T>, Failure> {
    setting.clone().map_err(|problems| {
        let message = format!("cannot tell where the runs are: {problems}");
        Failure::misuse(message, format!("correct that, or {remedy}"))
    })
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
        let verbosity = if flags.verbose || (!flags.quiet && is_on("PODWRIGHT_VERBOSE")) {
            Verbosity::Verbose
        } else if flags.quiet || is_on("PODWRIGHT_QUIET") {
            Verbosity::Quiet
        } else {
            Verbosity::Normal
        };
        let json = flags.json || is_on("PODWRIGHT_JSON");
        Self { terminal: Terminal::new(verbosity, json), json, flags, environment, interrupt: CancellationToken::new() }
    }

    /// CI systems set a variable that has no value to the empty text.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn flag_or_variable(&self, flag: &Option<String>, variable: &str) -> Option<String> {
        flag.as_deref().or(self.variable(variable)).map(str::to_owned)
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
        Options { params, matrix: Vec::new(), check_image, check_repository }
    }

    /// Each `NAME=VALUE` as typed. Those of the flags come last, so they win.
    fn param_pairs(&self) -> impl Iterator<Item = &str> {
        let from_variable = self.variable("PODWRIGHT_SET").unwrap_or_default().lines();
        from_variable.chain(self.flags.set.iter().map(String::as_str))
    }

    fn source(&self) -> Result<Source, Fatal> {
        let path = self.file();
        if !path.exists() {
            let hint = "`podwright init` writes one, and -f names another file";
            return Err(Failure::misuse(format!("there is no {}", path.display()), hint).into());
        }
        Ok(Source::read(&path)?)
    }

    pub(crate) fn workflow(&self) -> Result<Workflow, Fatal> {
        let source = self.source()?;
        let params = self.param_pairs().map(parse_param).collect::<Result<_, _>>()?;
        let from_variable =
            self.variable("PODWRIGHT_MATRIX").unwrap_or_default().lines().filter(|line| !line.trim().is_empty());
        let keys = from_variable.chain(self.flags.matrix.iter().map(String::as_str));
        let matrix: Vec<MatrixKey> = keys.map(parse_matrix_key).collect::<Result<_, _>>()?;
        check_each_key_once(&matrix[matrix.len() - self.flags.matrix.len()..])?;
        let workflow = podwright_spec::load(source, &Options { matrix, ..Self::load_options(params) })?;
        self.terminal.warnings(&Problems { source: workflow.source.clone(), list: workflow.warnings.clone() });
        Ok(workflow)
    }

    /// Whether a workflow file is there or was named.
    fn expects_workflow(&self) -> bool {
        self.flags.file.is_some() || self.variable("PODWRIGHT_FILE").is_some() || self.file().exists()
    }

    fn read_run_location(&self) -> Result<RunLocation, Fatal> {
        if !self.expects_workflow() {
            return Ok(RunLocation::default());
        }
        // A faulty pair gets a warning, and must not hide where the runs are.
        let params: Vec<_> = self.param_pairs().filter_map(|pair| parse_param(pair).ok()).collect();
        Ok(RunLocation::read(&self.source()?, &params)?)
    }

    /// For the commands about runs, which need no workflow file but take their backend from one that is there.
    pub(crate) fn run_location(&self) -> RunLocation {
        let location = self.read_run_location().unwrap_or_else(|fault| {
            let file = self.file().display().to_string();
            self.terminal.warning(&format!("the backend and namespace of {file} are not used: {fault}"));
            RunLocation::default()
        });
        for pair in &self.flags.set {
            // Only the name is shown, since the value may be a secret.
            let name = parse_param(pair).map_or_else(|_| pair.clone(), |(name, _)| name);
            if !location.params.contains(&name) {
                let reason = "a run keeps the params that it was launched with; `podwright run` takes new ones";
                self.terminal.warning(&format!("--set {name} has no effect: {reason}"));
            }
        }
        location
    }

    /// The name in the workflow file, or `None` if there is no file.
    pub(crate) fn workflow_name(&self) -> Result<Option<String>, Fatal> {
        match self.read_run_location()?.workflow_name? {
            // Reading the whole file reports the missing name.
            None if self.expects_workflow() => Ok(Some(self.workflow()?.name)),
            name => Ok(name),
        }
    }

    pub(crate) fn registry(&self, workflow: &Workflow) -> Result<Option<String>, Failure> {
        let registry = self.flag_or_variable(&self.flags.registry, "PODWRIGHT_REGISTRY").or(workflow.registry.clone());
        let Some(registry) = registry.filter(|name| !name.is_empty()) else { return Ok(None) };
        check_repository(&registry)
            .map_err(|fault| Failure::misuse(fault, "name one repository, as ghcr.io/acme/project"))?;
        Ok(Some(registry))
    }

    /// `None` if nothing names one.
    pub(crate) fn named_backend(&self, location: &RunLocation) -> Result<Option<Backend>, Failure> {
        if self.flags.backend.is_some() {
            return Ok(self.flags.backend);
        }
        let Some(word) = self.variable("PODWRIGHT_BACKEND") else {
            return required(&location.backend, CommonFlag::Backend);
        };
        match Backend::from_word(word) {
            Some(backend) => Ok(Some(backend)),
            None => {
                let hint = suggest(word, Backend::WORDS.iter().copied());
                Err(Failure::misuse(format!("PODWRIGHT_BACKEND is {word:?}, which is not a backend"), hint))
            }
        }
    }

    pub(crate) fn has_backend_flag(&self) -> bool {
        self.flags.backend.is_some()
    }

    pub(crate) fn backend_kind(&self, workflow: &Workflow) -> Result<Backend, Failure> {
        Ok(self.named_backend(&RunLocation::of(workflow))?.unwrap_or(Backend::DEFAULT))
    }

    pub(crate) fn namespace_flag(&self) -> Option<&str> {
        self.flags.namespace.as_deref()
    }

    /// For commands about runs, `--namespace` or `--context` means the cluster unless a backend is named.
    pub(crate) fn runs_backend_kind(&self, location: &RunLocation) -> Result<Backend, Failure> {
        let names_cluster = self.flags.namespace.is_some() || self.flags.context.is_some();
        Ok(self.named_backend(location)?.unwrap_or(if names_cluster { Backend::CLUSTER } else { Backend::DEFAULT }))
    }

    pub(crate) async fn backend(
        &self,
        kind: Backend,
        location: &RunLocation,
    ) -> Result<Arc<dyn podwright_launch::Backend>, Failure> {
        if !capabilities(kind).is_cluster {
            self.warn_of_cluster_flags(kind);
            return connect(kind, self.machine_settings()?).await.explained();
        }
        if capabilities(kind).has_batch_jobs {
            self.warn_of_cluster_flags(kind);
            return connect(kind, self.slurm_settings(location)?).await.explained();
        }
        let context = match self.flag_or_variable(&self.flags.context, "PODWRIGHT_CONTEXT") {
            Some(context) => Some(context),
            None => required(&location.context, CommonFlag::Context)?,
        };
        let namespace = match self.flag_or_variable(&self.flags.namespace, "PODWRIGHT_NAMESPACE") {
            Some(namespace) => Some(namespace),
            None => required(&location.namespace, CommonFlag::Namespace)?,
        };
        let own_image = Some(self.own_image_source());
        connect(kind, BackendSettings { context, namespace, own_image, ..BackendSettings::default() }).await.explained()
    }

    /// The flags with which a later command finds the runs of this one.
    pub(crate) fn flags_to_find_runs(&self, kind: Backend) -> String {
        if !capabilities(kind).is_cluster {
            return String::new();
        }
        let mut flags = format!(" --backend {kind}");
        for (flag, value) in
            [(CommonFlag::Context, &self.flags.context), (CommonFlag::Namespace, &self.flags.namespace)]
        {
            if let Some(value) = value {
                flags += &format!(" {} {value}", flag.name());
            }
        }
        flags
    }

    /// `None` for a run that has succeeded.
    pub(crate) fn failure_of(&self, record: &RunRecord) -> Option<Failure> {
        failure_of(record, &self.flags_to_find_runs(record.run.gang().backend))
    }

    fn slurm_settings(&self, location: &RunLocation) -> Result<BackendSettings, Failure> {
        let setting = |variable: &str, of_file: &Setting<String>| match self.variable(variable) {
            Some(value) => Ok(Some(value.to_owned())),
            None => required_or(of_file, &format!("set {variable}")),
        };
        let search = ProgramSearch::new(own_program(), &self.environment);
        let find_program = move |architecture: &str| {
            search
                .find(architecture)
                .map_err(|failure| podwright_launch::Error::new(failure.message, failure.hint.unwrap_or_default()))
        };
        Ok(BackendSettings {
            host: setting("PODWRIGHT_SLURM_HOST", &location.slurm_host)?,
            root: setting("PODWRIGHT_SLURM_ROOT", &location.slurm_root)?,
            find_program: Some(Arc::new(find_program)),
            ..self.machine_settings()?
        })
    }

    /// For a command whose backend is not Kubernetes.
    fn warn_of_cluster_flags(&self, kind: Backend) {
        for flag in [CommonFlag::Namespace, CommonFlag::Context] {
            if self.flags.has(flag) {
                let name = flag.name();
                self.terminal.warning(&format!("{name} has no effect on the {kind} backend; add --backend kubernetes"));
            }
        }
    }

    pub(crate) fn machine_settings(&self) -> Result<BackendSettings, Failure> {
        Ok(BackendSettings {
            state_dir: self.state_dir()?,
            program: own_program(),
            visible_gpus: self.environment.get("CUDA_VISIBLE_DEVICES").cloned(),
            ..BackendSettings::default()
        })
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
