//! Makes Python wheels, so that no test needs a package index.

use std::fs;
use std::path::Path;

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell};
use crate::images::{platforms, python_layer};
use crate::workspace::{pushing_to, workflow};

/// An extension module whose docstring is "native", declared by hand so that it needs no Python headers.
const MODULE: &str = r#"
struct Module { long count; void *type, *init; long index; void *copy; char *name, *doc; long size; void *rest[5]; };
static struct Module module = {1, 0, 0, 0, 0, "_speedups", "native", -1};
void *PyModule_Create2(struct Module *, int);
void *PyInit__speedups(void) { return PyModule_Create2(&module, 3); }
"#;

pub(crate) struct Wheel {
    name: String,
    version: String,
    tag: String,
    metadata: String,
    files: Vec<(String, Vec<u8>)>,
}

impl Wheel {
    /// A package whose `VERSION` is its version.
    pub(crate) fn new(name: &str, version: &str) -> Self {
        let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
        let (name, version, tag) = (name.to_owned(), version.to_owned(), "py3-none-any".to_owned());
        let files = vec![(format!("{name}/__init__.py"), format!("VERSION = {version:?}\n").into_bytes())];
        Self { name, version, tag, metadata, files }
    }

    pub(crate) fn tag(self, tag: &str) -> Self {
        Self { tag: tag.to_owned(), ..self }
    }

    pub(crate) fn needs(self, package: &str) -> Self {
        Self { metadata: format!("{}Requires-Dist: {package}\n", self.metadata), ..self }
    }

    pub(crate) fn file(mut self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.files.retain(|(known, _)| known != path);
        self.files.push((path.to_owned(), contents.as_ref().to_vec()));
        self
    }

    fn info(self, name: &str, contents: String) -> Self {
        let path = format!("{}-{}.dist-info/{name}", self.name, self.version);
        self.file(&path, contents)
    }

    /// A console script named after the package, which runs this statement.
    pub(crate) fn script(self, statement: &str) -> Self {
        let name = self.name.clone();
        self.file(&format!("{name}/cli.py"), format!("def main():\n    {statement}\n"))
            .info("entry_points.txt", format!("[console_scripts]\n{name} = {name}.cli:main\n"))
    }

    /// Adds the compiled module `_speedups`.
    pub(crate) fn native(self) -> Self {
        let folder = Project::empty();
        shell(folder.write("module.c", MODULE).tool("cc").args(["-shared", "-fPIC", "-nostdlib", "module.c"]));
        let path = format!("{}/_speedups.abi3.so", self.name);
        self.file(&path, fs::read(folder.path("a.out")).unwrap())
            .tag(&format!("cp38-abi3-manylinux_2_17_{}", std::env::consts::ARCH))
    }

    pub(crate) fn write(self, folder: &Path) {
        let (stem, tag, metadata) =
            (format!("{}-{}", self.name, self.version), self.tag.clone(), self.metadata.clone());
        let wheel = self.info("METADATA", metadata);
        let wheel = wheel.info("WHEEL", format!("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"));
        let record: String = wheel.files.iter().map(|(path, _)| format!("{path},,\n")).collect();
        let wheel = wheel.info("RECORD", format!("{record}{stem}.dist-info/RECORD,,\n"));
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(format!("{stem}-{tag}.whl")), zip(&wheel.files)).unwrap();
    }
}

/// Stored, not compressed.
fn zip(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let short = |number: usize| (number as u16).to_le_bytes();
    let long = |number: usize| (number as u32).to_le_bytes();
    let (mut body, mut directory) = (Vec::new(), Vec::new());
    for (name, contents) in files {
        let mut crc = flate2::Crc::new();
        crc.update(contents);
        let (name, size, offset) = (name.as_bytes(), long(contents.len()), long(body.len()));
        let version_to_date = [20, 0, 0, 0, 0, 0, 0, 0, 33, 0];
        let header =
            [&version_to_date[..], &crc.sum().to_le_bytes(), &size, &size, &short(name.len()), &[0; 2]].concat();
        directory.extend([&b"PK\x01\x02\x14\0"[..], &header, &[0; 10], &offset, name].concat());
        body.extend([&b"PK\x03\x04"[..], &header, name, contents].concat());
    }
    let count = short(files.len());
    [&body[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, &long(directory.len()), &long(body.len()), &[0; 2]]
        .concat()
}

/// The folder `index`, beside the project, takes the place of the package index.
pub(crate) fn with_index(mut project: Project, wheels: impl IntoIterator<Item = Wheel>) -> Project {
    let index = project.outside("index");
    fs::create_dir_all(&index).unwrap();
    wheels.into_iter().for_each(|wheel| wheel.write(&index));
    project.set("UV_OFFLINE", 1).set("UV_FIND_LINKS", index.display());
    project
}

pub(crate) fn python_project(settings: &str, requirements: &str, wheels: impl IntoIterator<Item = Wheel>) -> Project {
    let project = with_index(Project::new(&workflow(settings, "[python3, main.py]")), wheels);
    project.write("app/requirements.txt", requirements).write("app/main.py", "");
    project
}

/// Makes the project's base one with Python 3.11 and these packages.
pub(crate) fn on_python_base(registry: &Registry, project: Project, packages: &[&str]) -> Project {
    registry.put_image("python", "1", platforms()[0], &[python_layer("3.11", packages)]);
    project.replace("podwright.yaml", "scratch", &format!("\"{}/python:1\"", registry.host()));
    pushing_to(registry, project)
}

/// Writes a `pyproject.toml` that ends with `rest`, and locks it.
pub(crate) fn lock_project(project: &Project, folder: &str, rest: &str) {
    let head = "[project]\nname = \"app\"\nversion = \"1\"\nrequires-python = \">=3.8\"\n";
    project.write(format!("{folder}/pyproject.toml"), format!("{head}{rest}"));
    shell(project.tool("uv").args(["lock", "--project", folder]));
}
