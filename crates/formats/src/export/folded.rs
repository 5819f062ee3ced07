//! Folded stacks: a line of `PROCESS;outermost;…;innermost;LAST NANOSECONDS` for each.

use std::io::{BufWriter, Write};

use hsatrace_analysis::flame::{self, CUT, IDLE, NO_STACK};
use hsatrace_trace::text::printable;

use super::{Request, stacks};
use crate::error::Result;

/// Writes the text that flame graph tools and speedscope read.
pub fn folded(request: Request<'_>, out: &mut dyn Write) -> Result<Vec<String>> {
    let (stacks::Stacks { flame, warnings, .. }, mut out) =
        (stacks::read(request)?, BufWriter::new(out));
    let frames: Vec<_> = flame.paths.frames().iter().map(|it| field(&flame::name(it))).collect();
    for leaf in flame.leaves().iter().filter(|leaf| leaf.time_ns >= 1.0) {
        // To some readers, a line that begins with `#` is a comment.
        write!(out, "{};", field(&flame.processes[leaf.process].name).replacen('#', "_", 1))?;
        match leaf.path.map(|id| &flame.paths.all()[id as usize]) {
            Some(path) => {
                let names = path.frames.iter().rev().map(|&id| frames[id as usize].as_str());
                path.is_cut
                    .then_some(CUT)
                    .into_iter()
                    .chain(names)
                    .try_for_each(|name| write!(out, "{name};"))?
            }
            None => write!(out, "{NO_STACK};")?,
        }
        let mut last = field(leaf.kernel.map_or(IDLE, |id| &flame.kernels()[id].name));
        // A second number before the count would make it a line of a differential graph.
        if last
            .rsplit(' ')
            .next()
            .is_some_and(|word| word.chars().all(|c| c.is_ascii_digit() || c == '.'))
        {
            last.push('_');
        }
        writeln!(out, "{last} {}", leaf.time_ns.round() as u64)?;
    }
    out.flush()?;
    Ok(warnings)
}

fn field(text: &str) -> String {
    printable(text).replace(';', ":")
}
