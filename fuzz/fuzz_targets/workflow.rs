//! Any bytes give a workflow or problems that point into the file: the YAML tree, expressions, ranges, durations and quantities.
#![no_main]

use std::path::Path;

use podwright_spec::{Options, Source, import_kubeflow, load, parse_duration, parse_quantity};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(source) = Source::decode(Path::new("podwright.yaml"), bytes) else { return };
    for value in source.text.lines().filter_map(|line| line.rsplit(' ').next()) {
        parse_duration(value);
        assert!(parse_quantity(value).is_none_or(|quantity| quantity >= 0.0));
    }
    let options = Options { params: Vec::new(), matrix: Vec::new(), check_image: |_| Ok(()), check_repository: |_| Ok(()) };
    let refusals = [import_kubeflow(&source).err(), load(source.clone(), &options).err()];
    for span in refusals.iter().flatten().flat_map(|problems| &problems.list).filter_map(|problem| problem.span) {
        assert!(source.text.get(span.start..span.end).is_some(), "{span:?} is not a part of the file");
    }
});
