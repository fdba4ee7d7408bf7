//! Reads the wire captures in `tests/captures`.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::fs;
use std::path::{Path, PathBuf};

/// One `>` or `<` line of a capture.
#[derive(Debug, Clone)]
pub struct Captured {
    pub from_client: bool,
    pub bytes: Vec<u8>,
    /// The comment lines just above it, without their `#`.
    pub comments: Vec<String>,
}

/// The capture `name`, such as `stream/publish.txt`.
pub fn capture(name: &str) -> Vec<Captured> {
    let mut comments = Vec::new();
    let mut lines = Vec::new();
    for line in fs::read_to_string(folder().join(name)).unwrap().lines() {
        match line.split_at_checked(1) {
            Some(("#", comment)) => comments.push(comment.trim().to_owned()),
            Some((direction @ (">" | "<"), bytes)) => lines.push(Captured {
                from_client: direction == ">",
                bytes: hex::decode(bytes.trim()).unwrap(),
                comments: std::mem::take(&mut comments),
            }),
            _ => comments.clear(),
        }
    }
    lines
}

/// The name of every capture of `protocol`.
pub fn captures_of(protocol: &str) -> Vec<String> {
    let files = fs::read_dir(folder().join(protocol)).unwrap();
    let names = files.map(|file| format!("{protocol}/{}", file.unwrap().file_name().display()));
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".txt")).collect();
    names.sort();
    assert!(!names.is_empty());
    names
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures")
}
