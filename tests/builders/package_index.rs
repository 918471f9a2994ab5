//! Serves package indexes on loopback. Each is a folder of wheels and source archives.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::harness::{Project, suite_setting};
use crate::images::tar;
use crate::wheels::Wheel;
use crate::workspace::workflow;

/// The default index. It also has the real build backends.
pub(crate) const MAIN: &str = "main";
/// An index that wants the login `me:secret-password`.
pub(crate) const PRIVATE: &str = "private";
const LOGIN: &str = "Basic bWU6c2VjcmV0LXBhc3N3b3Jk";

pub(crate) struct Indexes {
    folder: TempDir,
    pub host: String,
    _server: Runtime,
}

impl Indexes {
    pub(crate) fn start(wheels: impl IntoIterator<Item = Wheel>) -> Self {
        let folder = TempDir::new().unwrap();
        let server = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let root = folder.path().to_owned();
        let routes = axum::Router::new().fallback(async move |request: Request| answer(&root, &request));
        server.spawn(async { axum::serve(listener, routes).await });

        let indexes = Self { folder, host, _server: server };
        indexes.add(MAIN, wheels);
        for backend in fs::read_dir(suite_setting("WHEELS")).unwrap().flatten() {
            std::os::unix::fs::symlink(backend.path(), indexes.folder(MAIN).join(backend.file_name())).unwrap();
        }
        indexes
    }

    fn folder(&self, index: &str) -> PathBuf {
        let folder = self.folder.path().join(index);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub(crate) fn add(&self, index: &str, wheels: impl IntoIterator<Item = Wheel>) -> &Self {
        for wheel in wheels {
            wheel.write(&self.folder(index));
        }
        self
    }

    /// Adds a source archive to the default index. `arguments` go to its `setup()`.
    pub(crate) fn add_source(&self, name: &str, version: &str, arguments: &str, files: &[(&str, &str)]) -> &Self {
        let setup = format!("from setuptools import *\nsetup(name={name:?}, version={version:?}, {arguments})");
        let files = files.iter().copied().chain([("setup.py", setup.as_str())]);
        let files: Vec<(String, &str)> = files.map(|(path, text)| (format!("{name}-{version}/{path}"), text)).collect();
        let files: Vec<(&str, &str)> = files.iter().map(|(path, text)| (path.as_str(), *text)).collect();
        let archive = fs::File::create(self.folder(MAIN).join(format!("{name}-{version}.tar.gz"))).unwrap();
        flate2::write::GzEncoder::new(archive, flate2::Compression::fast()).write_all(&tar(&files)).unwrap();
        self
    }

    pub(crate) fn url(&self, index: &str) -> String {
        format!("http://{}/{index}/simple/", self.host)
    }

    /// One page with all of the index's files.
    pub(crate) fn flat_url(&self, index: &str) -> String {
        format!("http://{}/{index}/flat/", self.host)
    }

    pub(crate) fn hash(&self, index: &str, file: &str) -> String {
        sha256(&self.folder(index).join(file))
    }

    /// A workspace `app` with these settings, whose rank runs `main.py`, and for which uv asks no other host.
    pub(crate) fn project(&self, settings: &str) -> Project {
        let mut project = Project::new(&workflow(settings, "[python3, main.py]"));
        project.set("UV_DEFAULT_INDEX", self.url(MAIN)).set("UV_PYTHON_DOWNLOADS", "never").set("UV_HTTP_RETRIES", 0);
        project.write("app/main.py", "");
        project
    }
}

fn sha256(file: &Path) -> String {
    Sha256::digest(fs::read(file).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(root: &Path, request: &Request) -> Response {
    let path = request.uri().path().replace("%2B", "+");
    let [index, kind, rest @ ..] = &path.split('/').skip(1).collect::<Vec<_>>()[..] else {
        return StatusCode::NOT_FOUND.into_response();
    };
    if *index == PRIVATE && request.headers().get(header::AUTHORIZATION).is_none_or(|login| login != LOGIN) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let (folder, name) = (root.join(index), rest.first().copied().unwrap_or_default());
    if *kind == "files" {
        return fs::read(folder.join(name)).map_err(|_| StatusCode::NOT_FOUND).into_response();
    }
    let mut links = String::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let file = entry.file_name().into_string().unwrap();
        if *kind == "flat" || file.split('-').next().unwrap().replace('_', "-") == name {
            links += &format!("<a href=\"/{index}/files/{file}#sha256={}\">{file}</a>\n", sha256(&entry.path()));
        }
    }
    if links.is_empty() {
        return StatusCode::NOT_FOUND.into_response();
    }
    ([(header::CACHE_CONTROL, "no-store")], Html(links)).into_response()
}
