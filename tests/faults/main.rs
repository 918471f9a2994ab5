//! Any registry, any base, any crash, any file: each gives a clean build's digest, or an error that names the cause.

#[path = "../harness/mod.rs"]
mod harness;

mod bases;
mod costs;
mod crashes;
mod ignore_files;
mod images;
mod limits;
mod local_bases;
mod logins;
mod other_tools;
mod registries;
mod site;
mod workspaces;
