use podwright_oci::LayerContents;
use tar::EntryType;

use super::*;

/// Each line is `folder/`, `file`, `file = TEXT`, `link -> TARGET` or `hard-link => TARGET`.
fn contents(lines: &[&str]) -> Contents {
    let mut archive = tar::Builder::new(Vec::new());
    for line in lines {
        let mut parts = line.splitn(3, ' ');
        let (path, sign, rest) = (parts.next().unwrap(), parts.next(), parts.next().unwrap_or_default());
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(0);
        if let Some(arrow @ ("->" | "=>")) = sign {
            header.set_entry_type(if arrow == "->" { EntryType::Symlink } else { EntryType::Link });
            archive.append_link(&mut header, path, rest).unwrap();
        } else {
            header.set_entry_type(if path.ends_with('/') { EntryType::Directory } else { EntryType::Regular });
            header.set_size(rest.len() as u64);
            archive.append_data(&mut header, path, rest.as_bytes()).unwrap();
        }
    }
    let mut contents = Contents::default();
    contents.stack(LayerContents::read(&archive.into_inner().unwrap()[..]).unwrap());
    contents
}

/// The version and then the packages, as `3.11.2 six=1.16.0`. `settings` holds variables, and perhaps the `USER`.
fn describe(files: &[&[&str]], settings: &str) -> String {
    let mut variables = BTreeMap::new();
    for (name, value) in settings.split(' ').filter_map(|pair| pair.split_once('=')) {
        variables.insert(name.to_owned(), value.to_owned());
    }
    let settings = Settings { user: variables.remove("USER").unwrap_or_default(), variables };
    let contents = contents(&files.concat());
    let Some(python) = Interpreter::find(&contents, &settings) else { return "none".to_owned() };
    let mut words = vec![python.version_with_patch().unwrap_or_else(|| python.version())];
    for (name, version) in python.packages() {
        words.push(format!("{name}={}", version.as_deref().unwrap_or("?")));
    }
    words.join(" ")
}

const DEBIAN: &[&str] = &[
    "bin -> usr/bin",
    "etc/passwd = root:x:0:0:root:/root:/bin/sh\nada:x:1000:1000::/home/ada:/bin/sh\n",
    "usr/bin/python3.11",
    "usr/bin/python3 -> python3.11",
    "usr/lib/python3/dist-packages/six.egg-info/PKG-INFO = Name: six\nVersion: 1.16.0\n",
    "var/lib/dpkg/status = Package: python3\nVersion: 3.11.1-1\n\nPackage: python3.11-minimal\nVersion: 3.11.2-6+deb12u5\n",
];

const OFFICIAL: &[&str] = &[
    "usr/local/bin/python3.11",
    "usr/local/bin/python3 -> python3.11",
    "usr/local/include/python3.11/patchlevel.h = #define PY_VERSION_HEX 1\n#define PY_VERSION  \"3.11.9\"\n",
    "usr/local/lib/python3.11/site-packages/pip-24.0.dist-info/",
];

const PYENV: &[&str] = &[
    "root/.pyenv/shims/python3",
    "root/.pyenv/versions/3.10.9/bin/python3 -> python3.10",
    "root/.pyenv/versions/3.10.9/bin/python3.10",
    "root/.pyenv/versions/3.10.9/lib/python3.10/site-packages/old-1.dist-info/",
    "root/.pyenv/versions/3.10.14/bin/python3 -> python3.10",
    "root/.pyenv/versions/3.10.14/bin/python3.10",
    "root/.pyenv/versions/3.10.14/include/python3.10/patchlevel.h = #define PY_VERSION \"3.10.14\"",
    "root/.pyenv/versions/3.10.14/lib/python3.10/site-packages/new-2.dist-info/",
    "root/.pyenv/versions/3.10.14/envs/train/bin/python3 -> /root/.pyenv/versions/3.10.14/bin/python3",
    "root/.pyenv/versions/3.10.14/envs/train/pyvenv.cfg = include-system-site-packages = false",
    "root/.pyenv/versions/3.10.14/envs/train/lib/python3.10/site-packages/own-3.dist-info/",
    "root/.pyenv/versions/train -> 3.10.14/envs/train",
];

#[test]
fn two_pythons_of_one_minor_version_keep_their_own_patch_and_packages() {
    assert_eq!(describe(&[DEBIAN, OFFICIAL], "PATH=/usr/local/bin:/bin"), "3.11.9 pip=24.0");
    assert_eq!(describe(&[DEBIAN, OFFICIAL], "PATH=/bin PYTHON_VERSION=3.11.9"), "3.11.2 six=1.16.0");
    assert_eq!(describe(&[DEBIAN], "PATH=/sbin"), "none");
}

#[test]
fn the_variable_gives_the_patch_only_of_its_own_minor_version() {
    let bare: &[&str] = &["opt/bin/python3", "opt/lib/python3.10/site-packages/", "opt/lib/python3.12/os.py"];
    assert_eq!(describe(&[bare], "PATH=/opt/bin PYTHON_VERSION=3.12.4"), "3.12.4");
    assert_eq!(describe(&[bare], "PATH=/opt/bin PYTHON_VERSION=3.10.4"), "3.12");
}

#[test]
fn conda_is_read_through_hard_links_and_its_package_cache_is_not_installed() {
    let conda: &[&str] = &[
        "opt/conda/bin/python3.11",
        "opt/conda/bin/python -> python3.11",
        "opt/conda/conda-meta/python-3.11.10-hc5c86c4_3_cpython.json",
        "opt/conda/conda-meta/python-dateutil-2.9.0-0.json",
        "opt/conda/pkgs/gone/lib/python3.11/site-packages/gone-1.dist-info/",
        "opt/conda/pkgs/t/torch-2.5.1_cu124.dist-info/METADATA = Name: torch\nVersion: 2.5.1+cu124\n",
        "opt/conda/lib/python3.11/site-packages/torch-2.5.1_cu124.dist-info/METADATA => opt/conda/pkgs/t/torch-2.5.1_cu124.dist-info/METADATA",
        "opt/conda/lib/python3.11/site-packages/~umpy-1.0.dist-info/",
        "opt/conda/lib/python3.11/site-packages/setuptools/_vendor/wheel-0.43.dist-info/",
    ];
    assert_eq!(describe(&[DEBIAN, conda], "PATH=/opt/conda/bin:/bin"), "3.11.10 torch=2.5.1+cu124");
}

#[test]
fn a_virtualenv_sees_the_systems_packages_only_if_it_says_so() {
    let packages: &[&str] = &["venv/lib/python3.11/site-packages/Typing_Extensions-4.12.dist-info/"];
    let closed = "venv/pyvenv.cfg = home = /usr/bin\ninclude-system-site-packages = false\nversion = 3.11.0";
    let open = closed.replace("false", "true");
    for program in ["venv/bin/python3 -> /usr/bin/python3", "venv/bin/python3"] {
        let with = |config: &str| describe(&[DEBIAN, packages, &[program, config]], "PATH=/venv/bin:/bin");
        assert_eq!(with(closed), "3.11.2 typing-extensions=4.12");
        assert_eq!(with(&open), "3.11.2 six=1.16.0 typing-extensions=4.12");
    }
    let linked = ["venv/bin/python3 -> /usr/bin/python3", closed, "tools/bin/python3 -> /venv/bin/python3"];
    assert_eq!(describe(&[DEBIAN, packages, &linked], "PATH=/tools/bin"), "3.11.2 six=1.16.0");
}

#[test]
fn a_pyenv_shim_follows_the_variable_then_the_file_then_the_path() {
    let with = |file: &[&str], variable: &str| {
        describe(&[DEBIAN, PYENV, file], &format!("PATH=/root/.pyenv/shims:/bin PYENV_VERSION={variable}"))
    };
    let global = ["root/.pyenv/version = 3.10.9\r\n"];
    assert_eq!(with(&global, ""), "3.10 old=1");
    assert_eq!(with(&global, "3.10"), "3.10.14 new=2");
    assert_eq!(with(&global, "train:3.10.9"), "3.10.14 own=3");
    assert_eq!(with(&global, "system"), "3.11.2 six=1.16.0");
    assert_eq!(with(&global, "3.12"), "none");
    assert_eq!(with(&[], ""), "3.11.2 six=1.16.0");
}

#[test]
fn the_first_folder_on_the_import_path_wins() {
    let more: &[&str] = &[
        "extra/six-3.dist-info/",
        "home/ada/.local/lib/python3.11/site-packages/six-2.dist-info/",
        "usr/local/lib/python3.11/dist-packages/easy-install.pth = import sys\n/src/apex\n./old-1.0-py3.11.egg\n",
        "usr/local/lib/python3.11/dist-packages/old-1.0-py3.11.egg/EGG-INFO/",
        "src/apex/apex.egg-info/",
    ];
    for (settings, six) in [("", "1.16.0"), ("USER=1000:1000", "2"), ("USER=ada PYTHONPATH=/extra", "3")] {
        let found = describe(&[DEBIAN, more], &format!("PATH=/bin {settings}"));
        assert_eq!(found, format!("3.11.2 apex=? old=1.0 six={six}"));
    }
}
