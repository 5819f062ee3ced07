//! Which frame of a stack is the user's own, and how a frame reads.

use hsatrace_trace::{
    Frame, FrameKind,
    text::{cut, printable, short_names},
};

use crate::operators::is_imported_operator;

/// The starts of the names of ROCm's runtimes.
const ROCM: [&str; 6] =
    ["libamdhip64", "libhsa-runtime", "libhsakmt", "librccl", "libroctx", "libamd_comgr"];
/// The same for its libraries of kernels, which a program does not own either.
const KERNEL_LIBRARIES: [&str; 11] = [
    "librocblas",
    "libhipblas",
    "libMIOpen",
    "librocsolver",
    "libhipsolver",
    "librocfft",
    "libhipfft",
    "librocsparse",
    "libhipsparse",
    "librocrand",
    "libhiprand",
];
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
/// Packages that every launch passes through.
const FRAMEWORKS: [&str; 2] = ["torch", "triton"];
/// Where those are when they were built from source, and where they put the code that they generate.
const FRAMEWORK_FOLDERS: [&str; 5] = [
    "/pytorch/torch/",
    "/python/triton/",
    "/torchinductor_",
    "/inductor_cache/",
    "/torch_compile_cache/",
];
/// Kineto cuts the start from each path, so there a package is known only by its name.
const PACKAGES: [&str; 16] = [
    "accelerate",
    "aiter",
    "deepspeed",
    "diffusers",
    "flash_attn",
    "lightning",
    "megatron",
    "numpy",
    "sglang",
    "timm",
    "torch",
    "torchvision",
    "transformer_engine",
    "transformers",
    "triton",
    "vllm",
];
const STANDARD_MODULES: [&str; 8] = [
    "asyncio/",
    "concurrent/",
    "contextlib.py",
    "functools.py",
    "multiprocessing/",
    "queue.py",
    "runpy.py",
    "threading.py",
];

pub(crate) fn file_name(frame: &Frame) -> Option<&str> {
    frame.file.as_deref()?.rsplit('/').next()
}

fn is_in(frame: &Frame, libraries: &[&str]) -> bool {
    file_name(frame).is_some_and(|name| libraries.iter().any(|start| name.starts_with(start)))
}

pub(crate) fn is_of_rocm(frame: &Frame) -> bool {
    frame.kind == FrameKind::Native && is_in(frame, &ROCM)
}

/// How many of a stack's innermost frames are HIP's and ROCr's, or are called by those.
pub fn within_runtime(frames: &[Frame]) -> usize {
    let native = frames.iter().take_while(|it| it.kind != FrameKind::Python).count();
    frames[..native].iter().rposition(|it| is_in(it, &ROCM[..2])).map_or(0, |place| place + 1)
}

/// Whether it is a program's call of HIP or ROCr. Their own threads have only libc outside them.
pub fn calls_runtime(frames: &[Frame]) -> bool {
    let within = within_runtime(frames);
    within > 0 && frames[within..].iter().any(|it| it.file.is_some() && !is_of_system(it))
}

pub(crate) fn is_of_system(frame: &Frame) -> bool {
    frame.kind == FrameKind::Native && is_in(frame, &SYSTEM)
}

/// The installed package that a frame is of.
fn package(frame: &Frame) -> Option<&str> {
    let file = frame.file.as_deref()?;
    match INSTALLED.iter().find_map(|folder| file.rsplit_once(folder)) {
        Some((_, within)) => within.split('/').next(),
        None if FRAMEWORK_FOLDERS.iter().any(|folder| file.contains(folder)) => Some(FRAMEWORKS[0]),
        None => file.split_once('/').map(|it| it.0).filter(|first| PACKAGES.contains(first)),
    }
}

fn is_installed(frame: &Frame) -> bool {
    package(frame).is_some()
}

/// Whether a Python frame is of Python's own library.
pub fn is_of_standard_library(frame: &Frame) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    let is_under = ["/lib/python3", "/lib64/python3"].iter().any(|folder| file.contains(folder));
    let is_cut_short = STANDARD_MODULES.iter().any(|start| file.starts_with(start));
    file.starts_with("<frozen ") || is_cut_short || is_under && !is_installed(frame)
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
            FrameKind::Native if Some(place) > inside_rocm && !is_of_system(frame) => {
                // Under Python, native code is mostly the interpreter's modules.
                Some(if frames.iter().any(|it| it.kind == FrameKind::Python) { 4 } else { 2 })
            }
            _ => None,
        }
    };
    let ranked = frames.iter().enumerate().filter_map(|it| Some((foreignness(&it)?, it.0)));
    ranked.min().map(|(_, place)| place)
}

/// The place of the frame that a stack's time is charged to. That is its [`own`], or where that says
/// little, the nearest caller that says more: one in a package that uses PyTorch, such as vLLM, or a
/// native function that has a name and is not ROCm's.
pub fn line(frames: &[Frame]) -> Option<usize> {
    let own = own(frames).filter(|&place| !is_imported_operator(&frames[place]))?;
    let is_stub = |name: &String| name.contains("__device_stub__");
    let is_programs = |frame: &Frame| match frames[own].kind {
        FrameKind::Python if is_installed(&frames[own]) => {
            frame.kind == FrameKind::Python
                && package(frame).is_some_and(|it| !FRAMEWORKS.contains(&it))
        }
        FrameKind::Python => true,
        _ => !is_of_system(frame) && !is_in(frame, &KERNEL_LIBRARIES),
    };
    let mut outward = (own..frames.len()).filter(|&place| is_programs(&frames[place]));
    let first = outward.clone().next().unwrap_or(own);
    let is_named = |&place: &usize| {
        frames[place].function.as_ref().is_some_and(|name| !is_stub(name) && name != "_start")
    };
    Some(outward.find(is_named).unwrap_or(first))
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

/// A [`label`] of about `width` characters at most. A C++ function loses its parameters first.
pub fn brief(frame: &Frame, width: usize) -> String {
    let Some(function) = &frame.function else { return cut(&label(frame), width) };
    let file = file_name(frame).map(|name| cut(&printable(name), width / 2));
    let place = label(&Frame { function: Some(String::new()), file, ..*frame });
    let room = width.saturating_sub(place.chars().count()).max(width / 2);
    match frame.kind {
        FrameKind::Python => cut(function, room) + &place,
        _ => short_names(&[function], room).concat() + &place,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file that ends in `?` has no symbol there.
    fn stack(files: &str) -> Vec<Frame> {
        let frame = |file: &str| Frame {
            kind: if file.contains(['/', '<']) { FrameKind::Python } else { FrameKind::Native },
            function: (!file.ends_with('?')).then(|| "<module>".into()),
            file: Some(file.into()),
            ..Frame::default()
        };
        files.split(' ').map(frame).collect()
    }

    fn own_file(files: &'static str) -> Option<&'static str> {
        files.split(' ').nth(own(&stack(files))?)
    }

    #[test]
    fn a_line_is_outside_the_framework_and_the_libraries_of_kernels() {
        for (files, place) in [
            ("/site-packages/torch/a.py /site-packages/vllm/llama.py /v/bin/vllm", 1),
            ("/site-packages/torch/a.py /site-packages/vllm/llama.py /w/serve.py", 2),
            ("/site-packages/torch/a.py /site-packages/torch/b.py <string>", 0),
            ("/w/python/triton/driver.py /tmp/torchinductor_me/ab/cab.py /w/train.py", 2),
            ("torch/nn/conv.py torchvision/resnet.py models/net.py", 2),
            ("librocblas.so.4 libggml.so? libggml.so main libc.so.6", 2),
            ("librocblas.so.4 stripped? stripped? libc.so.6", 1),
        ] {
            assert_eq!(line(&stack(files)), Some(place), "{files}");
        }
    }

    #[test]
    fn a_call_of_the_runtime_is_told_from_its_own_threads() {
        assert!(calls_runtime(&stack("libc.so.6 libhsa-runtime64.so.1 libamdhip64.so.7 main")));
        assert!(!calls_runtime(&stack("libc.so.6 libhsa-runtime64.so.1 libc.so.6")));
        assert!(!calls_runtime(&stack("libc.so.6 main libc.so.6")));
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
