//! What a rank leaves in `$PODWRIGHT_VALUES` is refused, or gives values that are parts of it and that read back as they are.
#![no_main]

// The file itself, since its crate keeps it private and would bring the Kubernetes client into every target.
#[allow(dead_code)]
#[path = "../../launch/src/values.rs"]
mod values;

use values::{MOST_VALUES_BYTES, parse_values};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(values) = parse_values(bytes) else { return };
    assert!(bytes.len() <= MOST_VALUES_BYTES);
    let text = String::from_utf8_lossy(bytes);
    let mut lines = Vec::new();
    for (name, value) in &values {
        assert!(text.contains(value.as_str()) && !value.contains(['\0', '\n', '\r', char::REPLACEMENT_CHARACTER]));
        lines.push(format!("{name}={value}"));
    }
    assert_eq!(parse_values(lines.join("\n").as_bytes()), Ok(values));
});
