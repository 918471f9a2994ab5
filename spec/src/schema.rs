//! Every key of the file, with its meaning. The reader and the JSON Schema both come from these tables.

use serde_json::{Map, Value, json};

use crate::model::{Backend, Entrypoint, FileSet, Framework, Scheduler, SlurmRuntime};

pub(crate) type Table = &'static [&'static [Key]];

pub(crate) struct Key {
    pub name: &'static str,
    pub required: bool,
    kind: Kind,
    pub about: &'static str,
}

enum Kind {
    Text,
    Count,
    Flag,
    Word(&'static [&'static str]),
    /// A list of texts, or one text.
    Texts,
    TextMap,
    /// A map of lists, or a list of maps.
    Matrix,
    Fragment,
    Fragments,
    Object(Table),
    TextOrObject(Table),
    CountOrObject(Table),
    Objects(Table),
    Named(Table),
}

use Kind::*;

const fn key(name: &'static str, kind: Kind, about: &'static str) -> Key {
    Key { name, required: false, kind, about }
}

const fn required(name: &'static str, kind: Kind, about: &'static str) -> Key {
    Key { name, required: true, kind, about }
}

pub(crate) const WORKFLOW: Table = &[&[
    required("version", Count, "The version of this file's format: 1."),
    required("name", Text, "The workflow's name, which begins the name of each run."),
    key("registry", Text, "The one repository that images are pushed to. Local runs need none."),
    key("backend", Word(Backend::WORDS), "Where ranks run. The default is local."),
    key("params", TextMap, "Values for ${{ params.NAME }}, which --set NAME=VALUE replaces."),
    key("storage", Fragment, "A Kubernetes volume source that holds the runs' output folders."),
    key("kubernetes", Object(KUBERNETES), "Settings for the Kubernetes backend."),
    key("slurm", Object(SLURM), "Settings for the Slurm backend."),
    key("workspaces", Named(WORKSPACE), "Source folders, and how each is built."),
    required("jobs", Named(JOB), "Gangs of ranks that start and end together."),
]];

pub(crate) const KUBERNETES: Table = &[&[
    key("context", Text, "The kubeconfig context. The default is the current one."),
    key("namespace", Text, "The namespace. The default is the context's."),
    key("serviceAccount", Text, "The service account of the ranks' pods."),
    key("imagePullSecrets", Texts, "Secrets that let nodes pull the images."),
    key("supervisorImage", Text, "An image with podwright on its PATH, for detached runs and downloads."),
]];

pub(crate) const SLURM: Table = &[&[
    key("host", Text, "The login node, as an ssh destination. Leave it out on the login node itself."),
    key("root", Text, "A folder that all nodes share, for records, code and outputs. The default is ~/.podwright."),
    key("runtime", Word(SlurmRuntime::WORDS), "`none` runs ranks with the site's own programs, and uses no image."),
    key("setup", Texts, "Lines that bash runs first, as `module load apptainer`."),
    key("options", TextMap, "Long options of sbatch for every rank, as `partition: batch`."),
]];

pub(crate) const WORKSPACE: Table = &[&[
    required("path", Text, "The folder, relative to this file."),
    key("files", Word(FileSet::WORDS), "Which files count: those in the folder, or those that git sees there."),
    key("include", Texts, "Files that ship although they are ignored, in gitignore syntax."),
    key("exclude", Texts, "Files to leave out, in gitignore syntax."),
    key("dest", Text, "Where the result lands in the image. The default is /ws/NAME."),
    key("owner", Text, "The files' numeric owner, as \"1000:1000\". The default is root."),
    key("cargo", Object(CARGO), "Ship programs that Cargo builds."),
    key("nix", Object(NIX), "Ship a Nix package and its closure."),
    key("python", Object(PYTHON), "Ship the files and their Python dependencies."),
    key("script", Object(SCRIPT), "Ship what a command makes."),
    key("env", TextMap, "Variables for the builder."),
    key("passEnv", Texts, "Variables that the builder takes from the caller."),
    key("inputs", Texts, "Paths outside `path` that the builder reads, relative to this file."),
    key("share", Flag, "Whether the build is kept in the registry. The default is true where its inputs are pinned."),
]];

pub(crate) const CARGO: Table = &[&[
    key("bins", Texts, "The programs to build. The default is all."),
    key("package", Text, "The package, in a Cargo workspace."),
    key("features", Texts, "Features to turn on."),
    key("defaultFeatures", Flag, "Whether the default features are on."),
    key("profile", Text, "The Cargo profile. The default is release."),
    key("static", Flag, "Link statically, so that the programs run on any base."),
    key("target", Text, "The Rust target for images, in place of the one that suits the platform."),
]];

pub(crate) const NIX: Table = &[&[
    key("file", Text, "The Nix file. The default is default.nix."),
    key("attr", Text, "The attribute of `file` to build."),
    key("flake", Text, "A flake in this workspace and its output, as \".#tools\"."),
]];

pub(crate) const PYTHON: Table = &[&[
    key("requirements", Text, "A requirements file, or a project's pyproject.toml or setup.py. Found if left out."),
    key("version", Text, "The image's Python version. The default is the base's."),
    key("provided", Texts, "Packages that the base has, which are left out with what only they need."),
    key("extras", Texts, "The project's extras to install."),
    key("groups", Texts, "The project's dependency groups to install. The default is none."),
]];

pub(crate) const SCRIPT: Table = &[&[
    required("command", Texts, "A list, or a string for /bin/sh -c."),
    required("outputs", Texts, "The files and folders that the command makes."),
    key("tools", Texts, "Programs that the command runs without naming them, so that a new version rebuilds."),
]];

pub(crate) const JOB: Table = &[&[
    key("needs", Texts, "Jobs that must succeed first."),
    key("matrix", Matrix, "Keys with lists of values, or a list of maps. Each cell is a run, with ${{ matrix.KEY }}."),
    key("maxParallel", Count, "How many cells of the matrix run at once. The default is all."),
    key("framework", Word(Framework::WORDS), "The framework whose settings each rank gets."),
    key("spread", Flag, "No two ranks on one node."),
    key("exclusive", Flag, "No rank shares a node with any other Podwright rank in the namespace."),
    key(
        "restarts",
        CountOrObject(RESTARTS),
        "How often the whole gang restarts: in all, or by kind. The default is 0.",
    ),
    key("stopGrace", Text, "The time from SIGTERM to SIGKILL. The default is 30s."),
    key("stallTimeout", Text, "No line from any rank for this long is a failure. The default is none."),
    key("priorityClass", Text, "The PriorityClass of the ranks' pods."),
    key("timeout", Text, "The longest the run may take from its first rank's start, as 12h."),
    key("startTimeout", Text, "The longest ranks may wait to start. The default is 30m, or none with `gang` or Slurm."),
    key("cache", Flag, "False launches again even after a success."),
    key("gang", Object(GANG), "A gang scheduler that places all ranks or none."),
    key("defaults", Object(DEFAULTS), "Settings for every role."),
    required("roles", Objects(ROLE), "Groups of ranks, numbered in this order."),
]];

pub(crate) const RESTARTS: Table = &[&[
    key("failures", Count, "Restarts after a rank crashes, or the gang stalls. The default is 0."),
    key("disruptions", Count, "Restarts after a preemption, an eviction or a lost node. The default is 10."),
    key("fatalExitCodes", Texts, "Exit codes after which nothing restarts."),
]];

pub(crate) const GANG: Table = &[&[
    required("scheduler", Word(Scheduler::WORDS), "The kind of gang scheduler."),
    key("queue", Text, "The queue, for Volcano and Kueue."),
    key("schedulerName", Text, "The pods' schedulerName, where it is not the usual one."),
]];

pub(crate) const IMAGE: Table = &[&[
    key("from", Text, "The base that `apt` and `run` are applied to."),
    key("apt", Texts, "Debian or Ubuntu packages to install."),
    key("run", Texts, "Commands for /bin/sh -c, run as root after `apt`."),
    key("dockerfile", Text, "A Dockerfile to build, relative to this file."),
    key("context", Text, "The Dockerfile's context, relative to this file. The default is the Dockerfile's folder."),
    key("target", Text, "The Dockerfile's stage to build. The default is the last."),
    key("args", TextMap, "The Dockerfile's build arguments."),
]];

const SETTINGS: &[Key] = &[
    key("image", TextOrObject(IMAGE), "The base: a reference, scratch, oci:DIR, docker-archive:FILE, or steps."),
    key("platform", Text, "As linux/arm64. The default is the base's own if it has one, else linux/amd64."),
    key("workspaces", Texts, "The workspaces in the image. The first is the working directory."),
    key("command", Texts, "A list, or a string for /bin/sh -c. Without it, the image's own runs."),
    key(
        "entrypoint",
        Word(Entrypoint::WORDS),
        "`image` keeps the image's entrypoint, with `command` as its arguments.",
    ),
    key("workingDir", Text, "The working directory."),
    key("processes", Count, "Processes in each pod, for torchrun and MPI. The default is 1."),
    key("node", Text, "The node to run on."),
    key("env", TextMap, "Variables. A null removes one."),
    key("passEnv", Texts, "Variables that the ranks take from the caller. Their values are not recorded."),
    key("labels", TextMap, "The pod's labels. A null removes one."),
    key("annotations", TextMap, "The pod's annotations. A null removes one."),
    key("nodeSelector", TextMap, "Labels that the node must have. A null removes one."),
    key("resources", TextMap, "cpu, memory, gpu or any resource name; sets request and limit alike."),
    key("tolerations", Fragments, "Kubernetes tolerations."),
    key("volumes", Fragments, "Kubernetes volume sources, each with a mountPath."),
    key("secrets", Texts, "Secrets whose keys become variables."),
    key("pod", Fragment, "A fragment of a Pod, merged last. The rank's container is `main`."),
    key("slurm", TextMap, "Long options of sbatch, on top of `slurm.options`. A null removes one."),
];

const GROUP: &[Key] = &[
    key("replicas", Count, "The number of ranks. The default is 1."),
    key("helper", Flag, "The role need not exit: it is stopped once all other ranks have succeeded."),
];

pub(crate) const DEFAULTS: Table = &[GROUP, SETTINGS];

pub(crate) const ROLE: Table = &[
    &[
        required("name", Text, "The role's name."),
        key("restarts", Count, "How often each rank of a helper role restarts alone. The default is 0."),
        key("nodes", Texts, "One node for each replica."),
        key("overrides", Objects(OVERRIDE), "Settings for single ranks of this role. Later ones win."),
    ],
    GROUP,
    SETTINGS,
];

pub(crate) const OVERRIDE: Table =
    &[&[required("index", Texts, "The ranks within the role: 0, \"1-2\" or [0, 2].")], SETTINGS];

pub(crate) fn keys(table: Table) -> impl Iterator<Item = &'static Key> {
    table.iter().copied().flatten()
}

/// Where a key belongs that was found at another level of the file.
pub(crate) fn place_of(name: &str) -> Option<&'static str> {
    let is_in = |table: Table| keys(table).any(|key| key.name == name);
    match name {
        // Other tools' files have these in many places.
        "name" | "version" => None,
        "apt" | "dockerfile" => Some("in a role's `image`"),
        "partition" | "account" | "qos" | "reservation" | "constraint" | "gres" | "exclusive" => {
            Some("in `slurm.options` or in a role's `slurm`, as any option of sbatch does")
        }
        _ if is_in(JOB) => Some("in a job, beside `roles`"),
        _ if is_in(DEFAULTS) => Some("in a role, or in the job's `defaults`"),
        _ if is_in(WORKFLOW) => Some("at the top level, beside `jobs`"),
        _ => None,
    }
}

/// A JSON Schema of the workflow file, for editors.
pub fn json_schema() -> Value {
    let mut schema = object(WORKFLOW);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("Podwright workflow");
    schema
}

fn object(table: Table) -> Value {
    let properties: Map<String, Value> = keys(table).map(|key| (key.name.to_owned(), property(key))).collect();
    let required: Vec<&str> = keys(table).filter(|key| key.required).map(|key| key.name).collect();
    json!({"type": ["object", "null"], "properties": properties, "required": required, "additionalProperties": false})
}

fn property(key: &Key) -> Value {
    let text = json!({"type": ["string", "number", "boolean", "null"]});
    let or_param = |schema: Value| json!({"anyOf": [schema, {"type": ["string", "null"], "pattern": "\\$\\{\\{"}]});
    let mut schema = match key.kind {
        Text => text,
        Count => or_param(json!({"type": "integer", "minimum": 0})),
        Flag => or_param(json!({"type": "boolean"})),
        Word(words) => or_param(json!({"enum": words})),
        Texts => json!({"anyOf": [{"type": "array", "items": text}, text]}),
        TextMap => json!({"type": ["object", "null"], "additionalProperties": text}),
        Matrix => json!({
            "type": ["object", "array", "null"],
            "additionalProperties": {"anyOf": [{"type": "array", "items": text}, text]},
            "items": {"type": "object", "additionalProperties": text},
        }),
        Fragment => json!({"type": ["object", "null"]}),
        Fragments => json!({"type": ["array", "null"], "items": {"type": "object"}}),
        Object(table) => object(table),
        TextOrObject(table) => {
            let mut schema = object(table);
            schema["type"] = json!(["string", "number", "boolean", "object", "null"]);
            schema
        }
        CountOrObject(table) => {
            let mut schema = object(table);
            schema["type"] = json!(["integer", "string", "object", "null"]);
            schema["minimum"] = json!(0);
            schema["pattern"] = json!("\\$\\{\\{");
            schema
        }
        Objects(table) => json!({"type": ["array", "null"], "items": object(table)}),
        Named(table) => json!({"type": ["object", "null"], "additionalProperties": object(table)}),
    };
    schema["description"] = json!(key.about);
    schema
}
