//! Directory trees and processes for tests.

use std::{
    fs,
    io::{Read, Write},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

/// A temporary root that holds these files.
pub fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

/// A child process that runs until it is dropped.
pub struct Waiting(Child);

impl Waiting {
    /// Starts one whose whole environment is `variables`.
    pub fn with(variables: &[(&str, &str)]) -> Self {
        let mut cat = Command::new("/bin/cat");
        cat.arg("-").env_clear().envs(variables.iter().copied());
        let mut child = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // Its arguments show in /proc only once the exec is through, which an echo proves.
        child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        Self(child)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        // This closes its input first.
        self.0.wait().unwrap();
    }
}
