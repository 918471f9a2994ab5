//! The workflow file: parses it, reports every fault in one pass, and expands roles into ranks.
//!
//! This crate serves the `podwright` program. Its items are not a stable interface.

mod arguments;
mod backend_check;
mod base;
mod cell;
mod fragment;
mod import;
mod launcher;
mod limits;
mod model;
mod problem;
mod read;
mod schema;
mod script;
mod select;
mod suggestions;
mod template;
mod values;
mod yaml;

pub use arguments::NoPlace;
pub use backend_check::BackendNeeds;
pub use base::{Base, Dockerfile, Steps};
pub use cell::{Cell, Matrix, declared_name, names_job};
pub use fragment::merge_fragment;
pub use import::{Imported, import_kubeflow};
pub use model::*;
pub use problem::{Problem, Problems, Source, Span};
pub use read::{MatrixKey, Options, RunLocation, Setting, load};
pub use schema::json_schema;
pub use suggestions::suggest;
pub use template::{Template, TemplatePart, Variable};
pub use values::{GPU, is_value_name, parse_duration, parse_quantity, tidy_name};
