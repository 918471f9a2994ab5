//! The commands and their flags.

mod tips;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, Args, Parser, Subcommand, ValueEnum};
use podwright_launch::capabilities;
use podwright_spec::Backend;

pub(crate) use self::values::{Limit, Param, Ports};
use self::values::{age, backend, idle_time, param, ports, size};

const EXAMPLES: &str = "\
A workflow (podwright.yaml) has jobs. Each launch of a job is a run, made of ranks: its processes,
containers or pods. A job with a matrix has a run for each combination of values, called a cell.

Examples:
  podwright init                        write a workflow for this folder
  podwright run                         run it on this machine
  podwright run --backend kubernetes    build, push and run it on the cluster
  podwright plan --set lr=0.1           say what that change would run, and why
  podwright run --help                  show a command's options

Exit status: 0 success, 1 a build or a job failed, 2 the workflow or the command
line is wrong, 130 interrupted.";

/// From source folders to a running distributed job, with one file and one command.
#[derive(Parser)]
#[command(name = "podwright", version, after_help = EXAMPLES, max_term_width = 100)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub common: Common,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options (each is also a variable, such as PODWRIGHT_BACKEND)")]
pub(crate) struct Common {
    /// The workflow file [default: podwright.yaml]
    #[arg(short, long, global = true, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Give one of the workflow's `params` another value; may be repeated
    #[arg(long, global = true, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
    /// Sweep these values for a key of a `matrix`; repeat it for other keys
    #[arg(long, global = true, value_name = "KEY=VALUE,...")]
    pub matrix: Vec<String>,
    /// The repository that images are pushed to, such as ghcr.io/acme/resnet
    #[arg(long, global = true, value_name = "REPO")]
    pub registry: Option<String>,
    /// Where jobs run [default: the workflow's `backend`, or else local]
    #[arg(long, global = true, value_parser = backend())]
    pub backend: Option<Backend>,
    /// The Kubernetes namespace [default: the workflow's, or else the context's]
    #[arg(short, long, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The kubeconfig context [default: the workflow's, or else the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The cache's folder [default: $XDG_CACHE_HOME/podwright]
    #[arg(long, global = true, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// Print only a JSON summary to stdout
    #[arg(long, global = true)]
    pub json: bool,
    /// Print only the jobs' output, warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Also print the build tools' output, registry requests and every cell of a sweep
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Build what has changed and run the jobs; show their logs, and exit with the result
    #[command(
        after_help = "Examples:\n  podwright run train --set lr=0.1 --replace\n  podwright run train -- --epochs 3\n  podwright run train --matrix lr=0.1,0.03\n  podwright run eval --from train\n  podwright run --backend kubernetes --locked --detach"
    )]
    Run(RunFlags),
    /// Run a job, and restart it in place on each saved edit
    #[command(
        after_help = "Examples:\n  podwright dev train --backend kubernetes\n  podwright dev train --stdin 0 -- --steps 10"
    )]
    Dev(DevFlags),
    /// Build, hand all jobs to a supervisor and return; they go on with the terminal closed
    #[command(
        after_help = "Examples:\n  podwright submit --backend kubernetes\n  podwright wait \"$(podwright submit)\"",
        mut_arg("detach", |flag| flag.hide(true))
    )]
    Submit(RunFlags),
    /// Build the images, and push them if there is a registry
    #[command(
        after_help = "Examples:\n  podwright build --registry ghcr.io/acme/resnet\n  podwright build --oci-layout images"
    )]
    Build(BuildFlags),
    /// Build, then print the Kubernetes objects or Slurm's batch script; needs no cluster
    #[command(after_help = "Example:\n  podwright render train | kubectl create --dry-run=server -f -")]
    Render(BuildFlags),
    /// Check the workflow file
    #[command(after_help = "Example:\n  podwright validate --backend kubernetes")]
    Validate,
    /// Say what `run` would do and why, changing nothing
    #[command(after_help = "Example:\n  podwright plan --backend kubernetes --set workers=8")]
    Plan(RunFlags),
    /// Draw the builds and jobs with what each needs, and mark those that are cached
    #[command(after_help = "Example:\n  podwright graph --format dot | dot -Tsvg > graph.svg")]
    Graph {
        #[command(flatten)]
        flags: BuildFlags,
        /// What to draw it as
        #[arg(long, value_enum, default_value_t = GraphFormat::Text)]
        format: GraphFormat,
    },
    /// List runs, or show a run, a job's latest runs or a submission
    #[command(
        after_help = "Examples:\n  podwright status --backend kubernetes\n  podwright status --job train --state failed --param lr=0.1"
    )]
    Status {
        /// The name of a run or a submission; or of a job, for its latest run [default: list all]
        #[arg(conflicts_with_all = ["job", "state", "param"])]
        run: Option<String>,
        #[command(flatten)]
        filter: StatusFilter,
    },
    /// Print the logs of a run or a submission
    #[command(
        after_help = "Examples:\n  podwright logs train --tail 20\n  podwright logs resnet-train-3fa9c1d2-1 --role worker --follow",
        mut_arg("run", or_submission)
    )]
    Logs(LogFlags),
    /// Wait for a run or a submission to end, and exit with its result
    #[command(
        after_help = "Example:\n  podwright wait resnet-train-3fa9c1d2-1 --backend kubernetes",
        mut_arg("run", or_submission)
    )]
    Wait(RunName),
    /// Stop a run or a submission; the logs stay
    #[command(after_help = "Example:\n  podwright cancel resnet-train-3fa9c1d2-1", mut_arg("run", or_submission))]
    Cancel(RunName),
    /// Launch a run again, with the code and settings that it had; builds nothing
    #[command(after_help = "Example:\n  podwright rerun resnet-train-3fa9c1d2-1")]
    Rerun(RunName),
    /// Run a command or a shell in a running rank, with its variables and working directory
    #[command(after_help = "Examples:\n  podwright exec train --rank 1\n  podwright exec train --all -- nvidia-smi")]
    Exec(ExecFlags),
    /// Make a rank's port reachable on 127.0.0.1, also across restarts
    #[command(after_help = "Examples:\n  podwright forward train 6006\n  podwright forward train 9000:8000 --rank 2")]
    Forward(ForwardFlags),
    /// Copy files from a run's output folder to this machine, also after the run has ended
    #[command(
        after_help = "Examples:\n  podwright download train checkpoints/latest\n  podwright download train --code --to ran"
    )]
    Download(DownloadFlags),
    /// Pin each base image's tag to its digest, in podwright.lock
    #[command(after_help = "Example:\n  podwright lock && git add podwright.lock")]
    Lock {
        /// Move the pins to the images that the tags name now
        #[arg(long)]
        update: bool,
    },
    /// Write a first podwright.yaml for the project in this folder
    #[command(after_help = "Example:\n  podwright init && podwright run")]
    Init,
    /// Convert a Kubeflow job into a workflow, and print that
    #[command(after_help = "Example:\n  podwright import pytorchjob.yaml > podwright.yaml")]
    Import {
        /// A file with a TrainJob, PyTorchJob, TFJob, MPIJob or JAXJob; `-` is stdin
        #[arg(value_name = "FILE")]
        manifest: PathBuf,
    },
    /// Free space: trim the cache, and remove old finished runs and submissions
    #[command(
        after_help = "Examples:\n  podwright gc --max-size 5Gi\n  podwright gc --backend kubernetes --older-than 2d"
    )]
    Gc(GcFlags),
    /// Print the workflow file's JSON Schema, for editors
    #[command(after_help = "Example:\n  podwright schema > podwright.schema.json")]
    Schema,
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(podwright completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Default)]
pub(crate) struct BuildFlags {
    /// The jobs or cells; the jobs that they need are included [default: all]
    #[arg(value_name = "JOB")]
    pub jobs: Vec<String>,
    /// Build again, even what is cached
    #[arg(long)]
    pub rebuild: bool,
    /// Exit with 2 if a base image is not pinned in podwright.lock
    #[arg(long)]
    pub locked: bool,
    /// Also write the images to this folder, as an OCI layout
    #[arg(long, value_name = "DIR")]
    pub oci_layout: Option<PathBuf>,
}

#[derive(Args, Default)]
pub(crate) struct RunFlags {
    #[command(flatten)]
    pub build: BuildFlags,
    /// Launch the named jobs again, even if they have succeeded
    #[arg(long)]
    pub rerun: bool,
    /// Start in this earlier run's output folder, to go on from its checkpoints
    #[arg(long, value_name = "RUN")]
    pub resume: Option<String>,
    /// Use a finished run in place of a needed job; without =RUN, its latest success
    #[arg(long, value_name = "JOB[=RUN]")]
    pub from: Vec<String>,
    /// First cancel each job's other runs that are still going
    #[arg(long)]
    pub replace: bool,
    /// Return once the last jobs are launched; `submit` does not wait for earlier ones either
    #[arg(long)]
    pub detach: bool,
    /// Words to append to the named jobs' commands
    #[arg(last = true, value_name = "ARG")]
    pub arguments: Vec<String>,
}

#[derive(Args)]
pub(crate) struct DevFlags {
    /// The job or cell [default: the only one]
    pub job: Option<String>,
    /// Give up the pods and GPUs after this long with no program running and no edit, or with `dev` closed
    #[arg(long, value_name = "AGE", default_value = "30m", value_parser = idle_time)]
    pub idle: Duration,
    /// Give this rank the terminal, for a debugger
    #[arg(long, value_name = "RANK")]
    pub stdin: Option<usize>,
    /// Use a finished run in place of a needed job; without =RUN, its latest success
    #[arg(long, value_name = "JOB[=RUN]")]
    pub from: Vec<String>,
    /// Start in this earlier run's output folder, to go on from its checkpoints
    #[arg(long, value_name = "RUN")]
    pub resume: Option<String>,
    /// Exit with 2 if a base image is not pinned in podwright.lock
    #[arg(long)]
    pub locked: bool,
    /// Words to append to the job's command
    #[arg(last = true, value_name = "ARG")]
    pub arguments: Vec<String>,
}

#[derive(Args)]
pub(crate) struct RunName {
    /// The name of a run, as `status` lists it; or of a job, for its latest run
    pub run: String,
}

#[derive(Args)]
pub(crate) struct LogFlags {
    #[command(flatten)]
    pub name: RunName,
    /// Keep printing until the run ends
    #[arg(long)]
    pub follow: bool,
    /// Only these ranks, by number, such as 0,2
    #[arg(long, value_delimiter = ',')]
    pub rank: Vec<usize>,
    /// Only the ranks of these roles
    #[arg(long, value_delimiter = ',')]
    pub role: Vec<String>,
    /// This attempt: 1 is the first, and each restart adds one [default: the latest]
    #[arg(long)]
    pub attempt: Option<u32>,
    /// Only each rank's last N lines
    #[arg(long, value_name = "N")]
    pub tail: Option<usize>,
    /// Begin each line with the time at which it was written, in UTC
    #[arg(long)]
    pub timestamps: bool,
}

#[derive(Args)]
pub(crate) struct ExecFlags {
    #[command(flatten)]
    pub name: RunName,
    /// The rank's number
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rank: usize,
    /// Run it in every rank, and begin each line with the rank's name
    #[arg(long, conflicts_with = "rank", requires = "command")]
    pub all: bool,
    /// The program and its arguments [default: a shell]
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub(crate) struct ForwardFlags {
    #[command(flatten)]
    pub name: RunName,
    /// The rank's port. LOCAL is the port on this machine: by default the same, and 0 takes a free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    pub ports: Ports,
    /// The rank's number
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rank: usize,
}

#[derive(Args)]
pub(crate) struct DownloadFlags {
    #[command(flatten)]
    pub name: RunName,
    /// A file or folder in the output folder [default: all of it]
    pub path: Option<PathBuf>,
    /// The folder to copy into [default: this one for a PATH, or else one named after the run]
    #[arg(long, value_name = "DIR")]
    pub to: Option<PathBuf>,
    /// Only list the files
    #[arg(long, conflicts_with = "to")]
    pub list: bool,
    /// Copy the code that the run had, in place of its output
    #[arg(long)]
    pub code: bool,
}

#[derive(Args)]
pub(crate) struct StatusFilter {
    /// List only the runs of this job or cell
    #[arg(long)]
    pub job: Vec<String>,
    /// List only the runs in these states
    #[arg(long, value_delimiter = ',', value_parser = ["pending", "running", "succeeded", "failed", "cancelled"])]
    pub state: Vec<String>,
    /// List only the runs with this value of a param or a matrix key
    #[arg(long, value_name = "NAME=VALUE", value_parser = param)]
    pub param: Vec<Param>,
}

#[derive(Args)]
pub(crate) struct GcFlags {
    /// Remove what was last used, or finished, longer ago than this, such as 12h or 7d
    #[arg(long, value_name = "AGE", default_value = "14d", value_parser = age)]
    pub older_than: Limit<Duration>,
    /// Then trim the cache, and the local runs, to this size each, such as 500Mi
    #[arg(long, value_name = "SIZE", default_value = "20Gi", value_parser = size)]
    pub max_size: Limit<u64>,
    /// Remove everything that is not in use, whatever its age
    #[arg(long, conflicts_with_all = ["older_than", "max_size"])]
    pub all: bool,
    /// Also remove the output folders of removed local runs, with their checkpoints
    #[arg(long)]
    pub outputs: bool,
    /// Only say what would be removed
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum GraphFormat {
    Text,
    Dot,
    Mermaid,
}

/// The common options that only some commands use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommonFlag {
    File,
    Set,
    Matrix,
    Registry,
    Backend,
    Namespace,
    Context,
    CacheDir,
}

impl CommonFlag {
    const ALL: [Self; 8] = [
        Self::File,
        Self::Set,
        Self::Matrix,
        Self::Registry,
        Self::Backend,
        Self::Namespace,
        Self::Context,
        Self::CacheDir,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::File => "--file",
            Self::Set => "--set",
            Self::Matrix => "--matrix",
            Self::Registry => "--registry",
            Self::Backend => "--backend",
            Self::Namespace => "--namespace",
            Self::Context => "--context",
            Self::CacheDir => "--cache-dir",
        }
    }
}

impl Common {
    pub(crate) fn has(&self, flag: CommonFlag) -> bool {
        match flag {
            CommonFlag::File => self.file.is_some(),
            CommonFlag::Set => !self.set.is_empty(),
            CommonFlag::Matrix => !self.matrix.is_empty(),
            CommonFlag::Registry => self.registry.is_some(),
            CommonFlag::Backend => self.backend.is_some(),
            CommonFlag::Namespace => self.namespace.is_some(),
            CommonFlag::Context => self.context.is_some(),
            CommonFlag::CacheDir => self.cache_dir.is_some(),
        }
    }
}

impl Arguments {
    pub(crate) fn from_words(words: &[OsString]) -> Result<Self, clap::Error> {
        Self::try_parse_from(words).map_err(|error| tips::add_tip(error, words))
    }

    /// The flags that are given and that the command never uses. Variables are not checked, as they serve many commands.
    pub(crate) fn unused_flags(&self) -> Vec<CommonFlag> {
        use CommonFlag::{Backend, CacheDir, Context, File, Matrix, Namespace, Registry, Set};
        let used: &[CommonFlag] = match self.command {
            Command::Run(_) | Command::Dev(_) | Command::Submit(_) | Command::Plan(_) | Command::Graph { .. } => {
                &CommonFlag::ALL
            }
            Command::Render(_) if self.common.backend.is_some_and(|kind| capabilities(kind).is_cluster) => {
                &[File, Set, Matrix, Registry, Backend, CacheDir]
            }
            Command::Build(_) | Command::Render(_) | Command::Lock { .. } => &[File, Set, Matrix, Registry, CacheDir],
            Command::Validate => &[File, Set, Matrix, Registry, Backend],
            Command::Status { .. } | Command::Logs(_) | Command::Wait(_) | Command::Cancel(_) | Command::Rerun(_) => {
                &[File, Set, Backend, Namespace, Context]
            }
            Command::Exec(_) | Command::Forward(_) => &[File, Set, Backend, Namespace, Context],
            Command::Download(_) => &CommonFlag::ALL,
            Command::Gc(_) => &[File, Set, Backend, Namespace, Context, CacheDir],
            Command::Init => &[File],
            Command::Import { .. } | Command::Schema | Command::Completions { .. } => &[],
        };
        CommonFlag::ALL.into_iter().filter(|flag| self.common.has(*flag) && !used.contains(flag)).collect()
    }
}

fn or_submission(name: Arg) -> Arg {
    name.help("The name of a run or a submission, as `status` lists it; or of a job, for its latest run")
}
