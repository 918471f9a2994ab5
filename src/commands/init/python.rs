//! Drafts a workspace and a job for a Python project.

use std::path::{Path, PathBuf};

use pep508_rs::pep440_rs::VersionSpecifiers;
use toml::Value;

use super::bases::{self, Framework, WantedPython};
use super::dependencies::{Dependencies, Document, from_poetry, normalised, read_text};
use super::draft::{Draft, children, list, relative};

const PYPROJECT: &str = "pyproject.toml";
const REQUIREMENTS: &str = "requirements.txt";
const CONDA_FILES: [&str; 2] = ["environment.yml", "environment.yaml"];
const TRAINING_SCRIPTS: [&str; 5] = ["train.py", "finetune.py", "scripts/train.py", "src/train.py", "tools/train.py"];
const USUAL_SCRIPTS: [&str; 3] = ["main.py", "run.py", "app.py"];
const NOT_SCRIPTS: [&str; 4] = ["setup.py", "conftest.py", "noxfile.py", "__init__.py"];

struct Project {
    folder: PathBuf,
    pyproject: Document,
    /// The root of its uv workspace, or its own folder.
    lock_folder: PathBuf,
}

/// What a job starts.
enum Program {
    /// `entry` is `MODULE:FUNCTION`.
    ConsoleScript {
        name: String,
        entry: String,
    },
    File(String),
    /// For `python -m`.
    Module(String),
}

/// One draft for a project. For a uv workspace with no program at its root, one for each member that has a program.
pub(super) fn drafts(root: &Path, folder: &Path) -> Vec<Draft> {
    let project = Project::read(folder);
    if project.named_program().is_none() {
        let members = project.members().into_iter().filter(|member| member.named_program().is_some());
        let drafts: Vec<Draft> = members.map(|member| member.draft(root)).collect();
        if !drafts.is_empty() {
            return drafts;
        }
    }
    if project.dependency_file().is_some() || project.program().is_some() {
        vec![project.draft(root)]
    } else {
        Vec::new()
    }
}

impl Project {
    fn read(folder: &Path) -> Self {
        let is_workspace_root = |above: &&Path| Document::read(&above.join(PYPROJECT)).has("tool.uv.workspace");
        let has_own_lock = folder.join("uv.lock").exists();
        let lock_folder = folder.ancestors().find(is_workspace_root).filter(|_| !has_own_lock).unwrap_or(folder);
        Self {
            folder: folder.to_owned(),
            pyproject: Document::read(&folder.join(PYPROJECT)),
            lock_folder: lock_folder.to_owned(),
        }
    }

    fn has(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    fn has_uv_lock(&self) -> bool {
        self.has(PYPROJECT) && self.lock_folder.join("uv.lock").exists()
    }

    fn name(&self) -> Option<String> {
        normalised(self.pyproject.text("project.name").or(self.pyproject.text("tool.poetry.name"))?)
    }

    /// The other projects of the uv workspace whose root this is.
    fn members(&self) -> Vec<Project> {
        let matching = |key: &str| {
            let folder = glob::Pattern::escape(&self.folder.to_string_lossy());
            let found = self.pyproject.texts(key).filter_map(|pattern| glob::glob(&format!("{folder}/{pattern}")).ok());
            found.flatten().flatten().collect::<Vec<PathBuf>>()
        };
        let excluded = matching("tool.uv.workspace.exclude");
        let mut folders = matching("tool.uv.workspace.members");
        folders
            .retain(|folder| *folder != self.folder && folder.join(PYPROJECT).exists() && !excluded.contains(folder));
        folders.iter().map(|folder| Project::read(folder)).collect()
    }

    /// The file that best says what to install: a lock's project, else whichever lists the dependencies.
    fn dependency_file(&self) -> Option<&'static str> {
        let has_any = |keys: &[&str]| keys.iter().any(|key| self.pyproject.has(key));
        let is_locked = self.has_uv_lock() || (self.has("poetry.lock") && self.has(PYPROJECT));
        let lists_dependencies = self.pyproject.texts("project.dependencies").next().is_some()
            || self.pyproject.texts("project.dynamic").any(|field| field == "dependencies");
        let has_script = has_any(&["project.scripts"]);
        if is_locked || has_any(&["tool.poetry"]) || (lists_dependencies && has_script) {
            Some(PYPROJECT)
        } else if self.has(REQUIREMENTS) {
            Some(REQUIREMENTS)
        } else if has_any(&["project", "tool.uv.workspace"]) || (self.has("setup.py") && self.has(PYPROJECT)) {
            Some(PYPROJECT)
        } else {
            self.has("setup.py").then_some("setup.py")
        }
    }

    fn dependencies(&self) -> Dependencies {
        let mut dependencies = Dependencies::default();
        if self.dependency_file() == Some(REQUIREMENTS) {
            dependencies.add_requirements_file(&self.folder.join(REQUIREMENTS));
            return dependencies;
        }
        dependencies.add_pyproject(&self.pyproject);
        for file in self.pyproject.texts("tool.setuptools.dynamic.dependencies.file") {
            dependencies.add_requirements_file(&self.folder.join(file));
        }
        dependencies.add_setup_py(&self.folder.join("setup.py"));
        if self.has_uv_lock() {
            let lock = Document::read(&self.lock_folder.join("uv.lock"));
            // A root that is no project stands for all its members.
            let names = match self.name() {
                Some(name) => vec![name],
                None => self.members().iter().filter_map(Project::name).collect(),
            };
            for name in names {
                dependencies.add_uv_lock(&lock, &name);
            }
        } else {
            dependencies.add_poetry_lock(&Document::read(&self.folder.join("poetry.lock")));
        }
        dependencies
    }

    fn wanted_python(&self) -> WantedPython {
        let required = match self.pyproject.text("project.requires-python") {
            Some(specifiers) => specifiers.to_owned(),
            None => from_poetry(self.pyproject.text("tool.poetry.dependencies.python").unwrap_or_default()),
        };
        let minor_version_in = |folder: &PathBuf| {
            read_text(&folder.join(".python-version")).trim().strip_prefix("3.")?.split('.').next()?.parse().ok()
        };
        WantedPython {
            required: required.parse().unwrap_or_else(|_| VersionSpecifiers::empty()),
            preferred: [&self.folder, &self.lock_folder].into_iter().find_map(minor_version_in),
        }
    }

    /// A program whose name or declaration shows that it is meant to be run. Training comes first.
    fn named_program(&self) -> Option<Program> {
        let declared = self.pyproject.entries("project.scripts").chain(self.pyproject.entries("tool.poetry.scripts"));
        let scripts: Vec<(&String, &str)> =
            declared.filter_map(|(name, entry)| Some((name, entry.as_str()?))).collect();
        let script_where = |is_wanted: &dyn Fn(&str) -> bool| {
            let (name, entry) = scripts.iter().find(|(name, _)| is_wanted(name))?;
            Some(Program::ConsoleScript { name: name.to_string(), entry: entry.to_string() })
        };
        let file_among = |names: &[&str]| Some(Program::File(names.iter().find(|name| self.has(name))?.to_string()));
        script_where(&|name| ["train", "finetune", "fine-tune"].iter().any(|word| name.contains(word)))
            .or_else(|| file_among(&TRAINING_SCRIPTS))
            .or_else(|| self.training_module())
            .or_else(|| script_where(&|name| normalised(name) == self.name()))
            .or_else(|| script_where(&|_| true))
            .or_else(|| file_among(&USUAL_SCRIPTS))
            .or_else(|| self.package_with(&["__main__.py"]).map(Program::Module))
    }

    /// The first folder that can be imported, and that has all these files.
    fn package_with(&self, files: &[&str]) -> Option<String> {
        let mut folders = children(&self.folder);
        if self.has(PYPROJECT) {
            folders.extend(children(&self.folder.join("src")));
        }
        let package = folders.iter().find(|folder| files.iter().all(|file| folder.join(file).exists()))?;
        Some(package.file_name()?.to_str()?.to_owned())
    }

    /// With no list of dependencies here, the package is rather a project of its own.
    fn training_module(&self) -> Option<Program> {
        self.dependency_file()?;
        Some(Program::Module(format!("{}.train", self.package_with(&["__init__.py", "train.py"])?)))
    }

    /// Falls back on any Python file at the top.
    fn program(&self) -> Option<Program> {
        self.named_program().or_else(|| {
            let mut files: Vec<String> =
                children(&self.folder).iter().map(|path| relative(&self.folder, path)).collect();
            files.retain(|name| name.ends_with(".py") && !NOT_SCRIPTS.contains(&name.as_str()));
            let with_main = files.iter().find(|name| read_text(&self.folder.join(name)).contains("__main__"));
            let for_training = files.iter().find(|name| name.split(['_', '-', '.']).any(|word| word == "train"));
            for_training.or(with_main).or(files.first()).cloned().map(Program::File)
        })
    }

    /// Whether the builder installs the project itself, and with it its console scripts.
    fn is_installed(&self) -> bool {
        let setting = self.pyproject.get("tool.uv.package").or(self.pyproject.get("tool.poetry.package-mode"));
        let has_backend = self.pyproject.has("build-system") || self.pyproject.has("tool.poetry");
        self.dependency_file() == Some(PYPROJECT) && setting.and_then(Value::as_bool).unwrap_or(has_backend)
    }

    fn command(&self, program: &Program) -> Vec<String> {
        let python = "python3".to_owned();
        match program {
            Program::ConsoleScript { name, .. } if self.is_installed() => vec![name.clone()],
            Program::ConsoleScript { entry, .. } => {
                let (module, function) = entry.split_once(':').unwrap_or((entry, "main"));
                let code = format!("import sys, {0}; sys.exit({0}.{1}())", module.trim(), function.trim());
                vec![python, "-c".to_owned(), code]
            }
            Program::File(path) => vec![python, path.clone()],
            Program::Module(name) => vec![python, "-m".to_owned(), name.clone()],
        }
    }

    fn builder_setting(&self, provided: &[&str]) -> Option<String> {
        let file = self.dependency_file()?;
        let mut keys = Vec::new();
        if CONDA_FILES.iter().chain(&[REQUIREMENTS]).any(|rival| *rival != file && self.has(rival)) {
            keys.push(format!("requirements: {file}"));
        }
        let mut comment = "installs the dependencies";
        if !provided.is_empty() {
            keys.push(format!("provided: {}", list(provided)));
            comment = "installs the others; these come from the base, or in a local run from your python3";
        }
        Some(format!("python: {{{}}}    # {comment}", keys.join(", ")))
    }

    fn draft(&self, root: &Path) -> Draft {
        let (dependencies, program) = (self.dependencies(), self.program());
        let script = match &program {
            Some(Program::File(path)) => read_text(&self.folder.join(path)),
            _ => String::new(),
        };
        let framework = Framework::of(&dependencies, &script);
        let base = bases::choose(framework, &dependencies, &self.wanted_python());

        let command = match &program {
            Some(program) if framework == Some(Framework::Mpi) => {
                list(&[vec!["mpirun".to_owned()], self.command(program)].concat())
            }
            Some(program) => list(&self.command(program)),
            None => "[python3, --version]    # name your program here".to_owned(),
        };
        let mut draft = Draft::new(root, &self.folder, &command);
        if program.is_none() {
            draft.doubts.push("no program was found, so write yours in its `command`".to_owned());
        } else if self.named_program().is_none() {
            draft.doubts.push(format!("its `command` is a guess: {command}"));
        }
        if self.dependency_file().is_none()
            && let Some(file) = CONDA_FILES.into_iter().find(|file| self.has(file))
        {
            draft.doubts.push(format!("{file} is not read; list the packages that the image lacks in {REQUIREMENTS}"));
        }
        draft.framework = framework.map(Framework::name);
        draft.settings.extend(self.builder_setting(&base.provided));
        if framework == Some(Framework::Torch) && base.provided.is_empty() && dependencies.has("torch") {
            let note = "# No PyTorch image that init knows has your version, so torch is installed too, which takes gigabytes.";
            let remedy = "# To avoid that, name an image that has it, and add `provided: [torch]` to `python`.";
            draft.settings.extend([note.to_owned(), remedy.to_owned()]);
        }
        draft.image = base.image;

        let mut environments = children(&self.folder);
        environments.retain(|folder| folder.join("pyvenv.cfg").exists() || folder.join("conda-meta").exists());
        if !environments.is_empty() {
            let names: Vec<String> = environments.iter().map(|folder| relative(&self.folder, folder)).collect();
            draft.settings.push(format!("exclude: {}", list(&names)));
        }
        draft
    }
}
