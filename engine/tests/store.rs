//! The store and snapshots alone: what is read is checked, and what is in use is kept.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use podwright_engine::{Digest, Scan, Selection, Store};

fn open() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    (folder, store)
}

#[test]
fn a_blob_or_tree_that_does_not_match_its_name_is_a_miss() {
    let (_folder, store) = open();
    let mut file = store.new_file().unwrap();
    file.write_all(b"other").unwrap();
    store.put_blob(file, Digest::of("text")).unwrap();
    assert!(store.get_blob(Digest::of("text")).is_none());

    let tree = store.put_tree(store.new_folder().unwrap()).unwrap();
    fs::write(tree.root().join("intruder"), "").unwrap();
    assert!(store.get_tree(tree.digest()).is_none());
}

#[test]
fn trimming_keeps_what_is_young_or_in_use() {
    let (_folder, store) = open();
    store.put(Digest::of("name"), &1).unwrap();
    let (draft, tree) = (store.new_file().unwrap(), store.put_tree(store.new_folder().unwrap()).unwrap());
    assert_eq!(store.trim(Duration::from_secs(3600), u64::MAX).bytes, 0);
    assert_eq!(store.trim(Duration::ZERO, 0).kept_bytes, 0);
    assert!(
        draft.path().exists()
            && store.get_tree(tree.digest()).is_some()
            && store.get::<u8>(Digest::of("name")).is_none()
    );
    let root = tree.root().to_owned();
    drop(tree);
    store.trim(Duration::ZERO, 0);
    assert!(!root.exists());
}

#[test]
fn a_file_that_grows_or_shrinks_in_mid_read_is_an_error() {
    for size in [5, 20] {
        let ((_folder, store), code) = (open(), tempfile::tempdir().unwrap());
        fs::write(code.path().join("log"), [0; 10]).unwrap();
        let scan = Scan::new(&store, &Selection::all(code.path())).unwrap();
        let mut contents = scan.entries()[0].open(code.path()).unwrap();
        contents.read_exact(&mut [0; 2]).unwrap();
        fs::write(code.path().join("log"), vec![1; size]).unwrap();
        assert!(contents.read_to_end(&mut Vec::new()).unwrap_err().to_string().contains("log changed while"));
    }
}
