//! Puts the page together.
//!
//! Text from a trace reaches the scripts only as compressed base64, so no name can end an element.

use std::io::{self, BufWriter, Write};

use base64::{engine::general_purpose::STANDARD, write::EncoderWriter};
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;

use super::spans::Spans;

const STYLE: &str = include_str!("web/page.css");
const BODY: &str = include_str!("web/body.html");
/// Each comes after those that it imports. They become one module, so they share top-level names.
const SCRIPTS: &[&str] = &[
    include_str!("web/text.js"),
    include_str!("web/dom.js"),
    include_str!("web/load.js"),
    include_str!("web/tracks.js"),
    include_str!("web/describe.js"),
    include_str!("web/paint.js"),
    include_str!("web/key.js"),
    include_str!("web/branches.js"),
    include_str!("web/timeline.js"),
    include_str!("web/place.js"),
    include_str!("web/jump.js"),
    include_str!("web/gestures.js"),
    include_str!("web/table.js"),
    include_str!("web/tables.js"),
    include_str!("web/charts.js"),
    include_str!("web/flame.js"),
    include_str!("web/summary.js"),
    include_str!("web/main.js"),
];

/// `text` is for viewers that run no scripts, as the previews of ticket systems do not.
pub fn write(
    out: &mut dyn Write,
    text: &str,
    data: &impl Serialize,
    spans: &Spans,
) -> io::Result<()> {
    let nonce = format!("{:032x}", fastrand::u128(..));
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>hsatrace report</title>
<style nonce="{nonce}">{STYLE}</style>
<pre id="plain">{text}</pre>
{BODY}"#
    )?;
    packed(out, "data", |out| Ok(serde_json::to_writer(out, data)?))?;
    packed(out, "spans", |out| spans.write_columns(out))?;
    writeln!(out, r#"<script type="module" nonce="{nonce}">"#)?;
    let lines = SCRIPTS.iter().flat_map(|script| script.lines());
    for line in lines.filter(|line| !line.starts_with("import ")) {
        writeln!(out, "{line}")?;
    }
    writeln!(out, "</script>\n</html>")
}

fn packed(
    out: &mut dyn Write,
    id: &str,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    write!(out, r#"<script type="application/gzip" id="packed-{id}">"#)?;
    let mut gzip = BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(4)));
    fill(&mut gzip)?;
    let mut base64 = EncoderWriter::new(out, &STANDARD);
    base64.write_all(&gzip.into_inner()?.finish()?)?;
    writeln!(base64.finish()?, "</script>")
}
