//! The daemon's folders. DIR itself may be anyone's, so each is checked, and then held open.

use std::{
    fs::{self, File, Metadata},
    io::{self, BufWriter, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};

use crate::host::place;

/// The log: a line for each process that has ended, and for each gap.
pub const LOG: &str = "audit";
/// A file for each process that has not ended, with the daemon's lock and socket.
pub const RUNNING: &str = "running";
pub const INCIDENTS: &str = "incidents";
/// Events that wait for their receiver.
pub const SPOOL: &str = "otlp";

const STAGING: &str = ".new";

/// The name of a file in a series. The zeros make names sort as their numbers do.
pub fn numbered(number: u64, ending: &str) -> String {
    format!("{number:010}{ending}")
}

/// The names and paths of the saved incidents, oldest first.
pub fn incident_files(top: &Path) -> anyhow::Result<Vec<(String, PathBuf)>> {
    let folder = Directory::open(top, INCIDENTS)?;
    let with_path = |(name, _): (String, _)| (name.clone(), folder.name.join(name));
    Ok(folder.list(".hsat")?.into_iter().map(with_path).collect())
}

pub struct Directory {
    file: File,
    /// For messages.
    pub name: PathBuf,
}

impl Directory {
    /// Opens a folder of `top` to write in, and makes it if need be.
    pub fn create(top: &Path, folder: &str) -> anyhow::Result<Self> {
        let name = top.join(folder);
        let create = || {
            let held = place::make_directory(&name)?;
            let directory = Self { file: File::open(place::path_of(&held))?, name: name.clone() };
            let about = directory.file.metadata()?;
            ensure!(
                about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o022 == 0,
                "another user owns it or can write in it"
            );
            Ok(directory)
        };
        create().with_context(|| format!("cannot use {}; give another --dir", name.display()))
    }

    /// Opens a folder that a daemon has made.
    pub fn open(top: &Path, folder: &str) -> anyhow::Result<Self> {
        Self::pin(top.join(folder)).map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::PermissionDenied => "only root can; run it with sudo",
                _ => "give the --dir that `hsatrace daemon` was given",
            };
            anyhow::anyhow!("cannot read {}: {error}; {fix}", top.join(folder).display())
        })
    }

    fn pin(name: PathBuf) -> io::Result<Self> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        Ok(Self { file: File::options().read(true).custom_flags(flags).open(&name)?, name })
    }

    /// A file's path through the open folder. That is short enough for a socket's address.
    pub fn path(&self, name: &str) -> PathBuf {
        place::path_of(&self.file).join(name)
    }

    /// The files whose names end so, in order of name.
    pub fn list(&self, ending: &str) -> io::Result<Vec<(String, Metadata)>> {
        let describe = |entry: fs::DirEntry| {
            let name =
                entry.file_name().into_string().ok().filter(|name| name.ends_with(ending))?;
            Some((name, entry.metadata().ok().filter(Metadata::is_file)?))
        };
        let mut files: Vec<_> =
            fs::read_dir(self.path(""))?.flatten().filter_map(describe).collect();
        files.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(files)
    }

    /// The numbers of the files that [`numbered`] has named, in order.
    pub fn numbers(&self, ending: &str) -> io::Result<Vec<u64>> {
        let number = |(name, _): &(String, _)| name.strip_suffix(ending)?.parse().ok();
        Ok(self.list(ending)?.iter().filter_map(number).collect())
    }

    /// Opens a private file to add to.
    pub fn append(&self, name: &str) -> io::Result<File> {
        File::options().append(true).create(true).mode(0o600).open(self.path(name))
    }

    /// Writes a file that appears whole or not at all.
    pub fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let replace = || {
            let mut out = BufWriter::new(self.append(STAGING)?);
            out.get_ref().set_len(0)?;
            write(&mut out)?;
            out.flush()?;
            // A power cut must not cost the older file too. A new one can wait for `sync`.
            if self.path(name).exists() {
                out.get_ref().sync_data()?;
            }
            fs::rename(self.path(STAGING), self.path(name))
        };
        replace().inspect_err(|_| _ = fs::remove_file(self.path(STAGING)))
    }

    /// Makes these files, and the list of names, survive a power cut.
    pub fn sync(&self, names: impl IntoIterator<Item = String>) {
        for name in names {
            let _ = File::open(self.path(&name)).and_then(|file| file.sync_data());
        }
        let _ = self.file.sync_all();
    }

    /// Removes the first files until the rest are within both limits, those that are spare by name
    /// and age before any other. The last stays, unless it is too old.
    pub fn prune(
        &self,
        ending: &str,
        max_bytes: u64,
        max_age: Duration,
        is_spare: impl Fn(&str, Duration) -> bool,
    ) -> io::Result<()> {
        let mut files = self.list(ending)?;
        let mut total: u64 = files.iter().map(|(_, about)| about.len()).sum();
        let last = files.last().map(|(name, _)| name.clone());
        let age = |about: &Metadata| about.modified().ok().and_then(|time| time.elapsed().ok());
        files.sort_by_cached_key(|(name, about)| !is_spare(name, age(about).unwrap_or_default()));
        for (name, about) in &files {
            let is_old = age(about) > Some(max_age);
            if is_old || total > max_bytes && Some(name) != last.as_ref() {
                fs::remove_file(self.path(name))?;
                total -= about.len();
                let limit = if is_old { "max_age" } else { "max_size" };
                log::info!("removed {} to keep within {limit}", self.name.join(name).display());
            }
        }
        Ok(())
    }
}
