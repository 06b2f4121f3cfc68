//! The README and the pages in docs/ are true, and complete.

mod reference;
mod snippets;

use std::fs;

use outbox_tests::environment::in_checkout;

/// The path of each page in the checkout, and its text.
fn pages() -> Vec<(String, String)> {
    let names = fs::read_dir(in_checkout("docs")).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let paths = names.filter(|name| name.ends_with(".md")).map(|name| format!("docs/{name}"));
    let read = |path: String| (path.clone(), fs::read_to_string(in_checkout(&path)).unwrap());
    paths.chain(["README.md".to_owned()]).map(read).collect()
}
