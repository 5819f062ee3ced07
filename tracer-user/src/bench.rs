//! What `cargo xtask bench` needs of the internals. Not a stable interface.

use std::{any::Any, io, sync::Arc};

use crate::{
    Config, Targets,
    probe::{Bpf, Options},
    process::{Target, libraries, maps},
};

/// Attaches an empty program at the sites of a default `record`, until the result is dropped. No
/// tracer that uses those sites can cost less.
pub fn floor(pid: u32) -> io::Result<impl Any> {
    let mut selection = Config::new(Targets::All).selection();
    selection.trace.remove(&crate::Trace::Kfd);
    let options = Options { selection, buffer_bytes: 4096, is_empty: true, ..Options::default() };
    let (attacher, target) = (Bpf::load(&options)?.1?, Arc::new(Target::open(pid)?));
    let (maps, mut attachments) = (maps::read(&target)?, Vec::new());
    for library in libraries::all(&target, &maps) {
        if let libraries::Mapped { file: Some(file), families, .. } = library {
            let mut attachment = attacher.prepare(file, &families, None, pid, false)?;
            attacher.set_tiers(&mut attachment, |_| true)?;
            attachments.push(attachment);
        }
    }
    Ok(attachments)
}
