//! Which frame of a stack is the user's own, and how a frame reads.

use hsatrace_trace::{Frame, FrameKind};

/// The starts of the names of ROCm's runtimes.
const ROCM: [&str; 6] =
    ["libamdhip64", "libhsa-runtime", "libhsakmt", "librccl", "libroctx", "libamd_comgr"];
/// The same for what every program stands on.
const SYSTEM: [&str; 10] = [
    "libc.",
    "libc-",
    "libpthread",
    "libstdc++",
    "libgcc_s",
    "libdrm",
    "libffi",
    "ld-",
    "[vdso]",
    "libpython",
];
const INSTALLED: [&str; 2] = ["/site-packages/", "/dist-packages/"];

fn file_name(frame: &Frame) -> Option<&str> {
    frame.file.as_deref()?.rsplit('/').next()
}

fn is_in(frame: &Frame, libraries: &[&str]) -> bool {
    file_name(frame).is_some_and(|name| libraries.iter().any(|start| name.starts_with(start)))
}

pub(crate) fn is_of_rocm(frame: &Frame) -> bool {
    frame.kind == FrameKind::Native && is_in(frame, &ROCM)
}

fn is_installed(frame: &Frame) -> bool {
    frame.file.as_ref().is_some_and(|file| INSTALLED.iter().any(|folder| file.contains(folder)))
}

/// Whether a Python frame is of Python's own library.
pub fn is_of_standard_library(frame: &Frame) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    let is_under = ["/lib/python3", "/lib64/python3"].iter().any(|folder| file.contains(folder));
    file.starts_with("<frozen ") || is_under && !is_installed(frame)
}

/// Whether a Python frame only starts the program: the script that pip makes for a command, or the
/// `-c` of a `multiprocessing` worker. Other code that has no file is no more use to look at.
fn is_launcher(frame: &Frame) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    let is_command = file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['/', '.']));
    file.starts_with('<') || is_command && frame.function.as_deref() == Some("<module>")
}

/// The place of the user's own innermost frame. That is Python outside installed packages and
/// launchers, or else outside the standard library, or else native code that has called into ROCm
/// or the system.
pub fn own(frames: &[Frame]) -> Option<usize> {
    let inside_rocm = frames.iter().rposition(is_of_rocm);
    let foreignness = |&(place, frame): &(usize, &Frame)| {
        match frame.kind {
            FrameKind::Python if is_installed(frame) => Some(1),
            FrameKind::Python if is_of_standard_library(frame) => Some(3),
            FrameKind::Python if is_launcher(frame) => Some(2),
            FrameKind::Python => Some(0),
            FrameKind::Native if Some(place) > inside_rocm && !is_in(frame, &SYSTEM) => {
                // Under Python, native code is mostly the interpreter's modules.
                Some(if frames.iter().any(|it| it.kind == FrameKind::Python) { 4 } else { 2 })
            }
            _ => None,
        }
    };
    let ranked = frames.iter().enumerate().filter_map(|it| Some((foreignness(&it)?, it.0)));
    ranked.min().map(|(_, place)| place)
}

/// `next_batch (data.py:63)`, `pthread_join (libc.so.6)` or `libffi.so.8+0xc055`.
pub fn label(frame: &Frame) -> String {
    let place = match (frame.kind, file_name(frame), frame.line) {
        (FrameKind::Kernel, ..) => Some("kernel".to_owned()),
        (_, Some(file), Some(line)) => Some(format!("{file}:{line}")),
        (_, file, _) => file.map(String::from),
    };
    match (&frame.function, place) {
        (Some(function), Some(place)) => format!("{function} ({place})"),
        (Some(function), None) => function.clone(),
        (None, Some(place)) => format!("{place}+{}", frame.offset),
        (None, None) => frame.offset.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own_file(files: &'static str) -> Option<&'static str> {
        let frame = |file: &str| Frame {
            kind: if file.starts_with(['/', '<']) { FrameKind::Python } else { FrameKind::Native },
            function: Some("<module>".into()),
            file: Some(file.into()),
            ..Frame::default()
        };
        files.split(' ').nth(own(&Vec::from_iter(files.split(' ').map(frame)))?)
    }

    #[test]
    fn the_users_own_frame_is_the_innermost_of_the_least_foreign() {
        let (torch, queue) =
            ("/v/lib/python3.12/site-packages/torch/a.py", "/usr/lib/python3.12/queue.py");
        let stacks = [
            (
                "libc.so.6 /usr/lib/python3.12/queue.py /v/lib/python3.12/site-packages/torch/a.py /w/data.py /w/train.py",
                Some("/w/data.py"),
            ),
            (
                "/usr/lib/python3.12/queue.py /v/lib/python3.12/site-packages/torch/a.py python3",
                Some(torch),
            ),
            ("/v/lib/python3.12/site-packages/torch/a.py <string>", Some(torch)),
            ("/v/lib/python3.12/site-packages/torch/a.py /v/bin/vllm", Some(torch)),
            ("/v/lib/python3.12/site-packages/torch/a.py /w/bin/train.py", Some("/w/bin/train.py")),
            ("/usr/lib/python3.12/queue.py <string>", Some("<string>")),
            ("_queue.so /usr/lib/python3.12/queue.py python3", Some(queue)),
            (
                "libc.so.6 shim.so libhsa-runtime64.so.1 libamdhip64.so.7 libggml.so main libc.so.6",
                Some("libggml.so"),
            ),
            ("libc.so.6 libhsa-runtime64.so.1 libc.so.6", None),
        ];
        stacks.into_iter().for_each(|(files, own)| assert_eq!(own_file(files), own, "{files}"));
    }
}
