//! The tables against the real libraries, a real compiler, and values worked out by hand.

use std::{collections::BTreeMap, fs, process::Command};

use hsatrace_trace::{
    Args, Call, Direction, Space, Value,
    testing::{cases, rocm_lib_dir},
};
use object::{Object, ObjectSymbol, SymbolKind};
use serde_json::json;

use super::*;

fn spec(symbol: &str) -> Arc<Spec> {
    let family = Family::ALL.into_iter().find(|family| family.owns(symbol)).unwrap();
    function(family, &[symbol.to_owned()])
}

fn all() -> impl Iterator<Item = &'static Arc<Spec>> {
    LIBRARIES.iter().chain([&*IOCTLS]).flat_map(Table::values)
}

fn by_name(spec: &Spec, raw: &Raw, result: Option<i64>) -> serde_json::Value {
    json!(spec.function.params.iter().zip(&spec.args(raw, result)).collect::<BTreeMap<_, _>>())
}

fn bytes(words: &[u64]) -> &[u8] {
    bytemuck::cast_slice(words)
}

#[test]
fn every_export_of_the_rocm_libraries_is_in_the_tables() {
    for (family, file) in [(Family::Hsa, "libhsa-runtime64.so"), (Family::Hip, "libamdhip64.so")] {
        let image = fs::read(rocm_lib_dir().join(file)).unwrap();
        let elf = object::File::parse(&*image).unwrap();
        let mut aliases = BTreeMap::<u64, Vec<String>>::new();
        for symbol in elf.dynamic_symbols().filter(|symbol| symbol.is_definition()) {
            let name = symbol.name().unwrap();
            let foreign =
                ["hiprtc", "amd_dbgapi", "__gnu", "_ZN"].iter().any(|p| name.starts_with(p));
            let is_api = symbol.kind() == SymbolKind::Text && !foreign;
            assert_eq!(family.owns(name), is_api, "{name}");
            assert!(
                Family::ALL
                    .iter()
                    .all(|&other| other == family || other.signature_symbol() != name)
            );
            if is_api {
                aliases.entry(symbol.address()).or_default().push(name.to_owned());
            }
        }
        assert!(aliases.values().flatten().any(|name| name == family.signature_symbol()));
        for symbols in aliases.values() {
            let found = function(family, symbols);
            assert!(names().any(|name| name == found.function.name), "{symbols:?}");
            assert!(symbols.iter().all(|name| Arc::ptr_eq(&spec(name), &found)), "{symbols:?}");
        }
    }
}

#[test]
fn twins_fold_into_one_name() {
    for (symbol, name) in [
        ("hipMemcpyAsync_spt", "hipMemcpyAsync"),
        ("hipGetDevicePropertiesR0600", "hipGetDeviceProperties"),
        ("_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjm", "hipExtModuleLaunchKernel"),
        ("hsa_signal_store_release", "hsa_signal_store_screlease"),
    ] {
        assert_eq!(spec(symbol).function.name, name);
    }
    for symbol in ["pncclAllReduce", "_Z8ncclInitv", "roctx_version_major", "_Z99hipA", ""] {
        assert!(!Family::ALL.iter().any(|family| family.owns(symbol)), "{symbol}");
    }
}

#[test]
fn nothing_is_claimed_of_what_is_not_known() {
    let new = spec("hipTomorrow_spt");
    assert_eq!((new.function.name.as_str(), new.function.returns_status), ("hipTomorrow", false));
    assert_eq!(new.capture, Capture::default());
    assert_eq!(spec("roctxTomorrow").result(1), None);
    assert_eq!(ioctl(0x7f).function.name, "AMDKFD_IOC_0x7F");
    assert_eq!(ioctl(0x7f).result(-25i64 as u64), Some(-25));
    assert!((1..=0x28).all(|number| names().any(|name| name == ioctl(number).function.name)));
}

#[test]
fn an_unknown_export_has_its_status_and_never_counts_as_failed() {
    for (symbol, register, result, name) in [
        ("hipTomorrow", 0, Some(0), Some("hipSuccess")),
        ("hipTomorrow", 0xdead << 32 | 2, Some(2), Some("hipErrorOutOfMemory")),
        ("hsa_tomorrow", 0x1001, Some(0x1001), Some("HSA_STATUS_ERROR_INVALID_ARGUMENT")),
        ("ncclTomorrow", 8, Some(8), Some("ncclTimeout")),
        ("ncclTomorrow", 99, Some(99), None),
        ("hipTomorrowName", 0x7f12_3456_789a, None, None),
        ("hipTomorrowCount", u64::MAX, None, None),
    ] {
        let new = spec(symbol);
        assert_eq!(new.result(register), result, "{symbol}");
        assert_eq!(by_name(&new, &Raw::default(), result), json!({"as_status": name}));
        assert!(!Call { function: new.function.clone(), result, ..Call::default() }.failed());
    }
}

#[test]
fn the_gaps_of_a_library_are_its_functions_that_have_no_row() {
    let dir = tempfile::tempdir().unwrap();
    let (source, library) = (dir.path().join("source.c"), dir.path().join("library.so"));
    let gaps = |code| {
        fs::write(&source, code).unwrap();
        let mut compiler = Command::new("gcc");
        compiler.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(&source);
        assert!(compiler.status().unwrap().success());
        catalog_gaps(&library).map(Vec::from_iter).map_err(|error| error.to_string())
    };
    let hip =
        "int hipVariable; void hipImported(void); void hipLaunchKernel(void) { hipImported(); }
        void hipFree_spt(void) {} void hipTomorrow(void) {} void hipTomorrow_spt(void) {}
        void hiprtcTomorrow(void) {} void ncclTomorrow(void) {}";
    assert_eq!(gaps(hip).unwrap(), ["hipTomorrow"]);
    assert_eq!(
        gaps("void hipTomorrow(void) {}").unwrap_err(),
        "it is not ROCr, HIP, roctx or RCCL"
    );
    assert_eq!(catalog_gaps(&source).unwrap_err().to_string(), "it is not an ELF file");
}

#[test]
#[ignore = "needs the real RCCL and roctx"]
fn every_export_of_rccl_and_roctx_of_the_newest_rocm_is_in_the_tables() {
    for file in ["librccl.so.1", "libroctx64.so.4"] {
        assert_eq!(catalog_gaps(&rocm_lib_dir().join(file)).unwrap(), [].into(), "{file}");
    }
}

#[test]
fn a_role_with_a_misspelt_key_or_parameter_is_refused() {
    let parse = |text| Role::parse(text, &["ptr".into()]);
    assert_eq!(parse("free address=ptr"), Some(Role::Free { address: Some(0), handle: None }));
    for text in ["free adress=ptr", "free address=p", "copy dst", "copy direction=up", "launch ptr"]
    {
        assert_eq!(parse(text), None, "{text}");
    }
}

#[test]
fn only_launches_by_address_have_a_host_function() {
    let launches = ["hipLaunchKernel", "hipLaunchKernelExC", "hipModuleLaunchKernel"];
    assert_eq!(launches.map(host_function_slot), [Some(0), Some(1), None]);
}

#[test]
fn the_newer_collectives_have_their_communicator_and_size() {
    let args = |name, slots: &[u64]| {
        let spec = spec(name);
        assert!(matches!(spec.role, Role::Collective { .. }), "{name}");
        let args = by_name(&spec, &Raw { slots, ..Raw::default() }, Some(0));
        json!([args["comm"], args["stream"], args["bytes"]])
    };
    assert_eq!(args("ncclAllReduceWithBias", &[1, 1, 10, 7, 0, 12, 5]), json!(["0xc", "0x5", 40]));
    let put = [1, 10, 9, 3, 1, 1, 1, 1, 1, 12, 5];
    assert_eq!(args("ncclPutSignal", &put), json!(["0xc", "0x5", 20]));
    assert_eq!(args("ncclSignal", &[3, 1, 1, 1, 12, 5]), json!(["0xc", "0x5", 0]));
    assert_eq!(args("ncclWaitSignal", &[1, 1, 12, 5]), json!(["0xc", "0x5", 0]));
}

#[test]
fn every_row_keeps_to_the_limits() {
    for spec in all() {
        let Function { name, params, domain, .. } = &*spec.function;
        assert!(params.iter().all(|p| params.iter().filter(|&q| p == q).count() == 1), "{name}");
        assert!(!matches!(spec.capture.input, Some(Input::Bytes { len: 169.., .. })), "{name}");
        assert!(*domain != Domain::Kfd || spec.capture == Capture::default(), "{name}");
        if spec.hot || spec.role == Role::Launch {
            assert!(params.len() <= Args::INLINE, "{name}");
        }
        // Given all that it asks for and no more, every field is there.
        let slots = vec![1; spec.capture.slots.into()];
        let (input, output) = match spec.capture.input {
            Some(Input::Bytes { len, .. }) => (len.into(), 16),
            _ => (96, if *domain == Domain::Kfd { 96 } else { 16 }),
        };
        let (input, output) = (&[0; 168][..input], Some(&[0; 96][..output]));
        let args = spec.args(&Raw { slots: &slots, input, output, ..Raw::default() }, Some(0));
        for (param, value) in spec.params.iter().zip(args.iter().cloned()) {
            assert_eq!(matches!(param, Param::Blank), value == Value::Unknown, "{name}");
        }
    }
}

/// Builds `callers.cpp`, whose calls land in a function that prints its registers and stack.
#[test]
fn slots_agree_with_a_compiled_caller() {
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("callers");
    let mut compiler = Command::new("g++");
    compiler.args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&program);
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/catalog/callers.cpp"));
    assert!(compiler.status().unwrap().success());
    let printed = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();

    let launch = json!({"function": "0xf", "grid": [1, 2, 3], "block": [4, 5, 6], "lds_bytes": 7,
        "stream": "0x5"});
    let expected = json!({
        "hipLaunchKernel": launch,
        "hipModuleLaunchKernel": launch,
        "hipExtModuleLaunchKernel": launch,
        "hipConfigureCall": {"grid": [1, 2, 3], "block": [4, 5, 6], "lds_bytes": 7, "stream": "0x5"},
        "hipMemcpy2DToArrayAsync": {"dst": "0xd", "src": "0xc", "width": 30, "height": 4,
            "kind": "host-to-device", "stream": "0x5", "bytes": 120},
        "hipMemcpy3DAsync": {"dst": "0xd", "src": "0xc", "width": 30, "height": 4, "depth": 2,
            "kind": "device-to-host", "stream": "0x5", "bytes": 240},
        "hipMemcpyParam2D": {"WidthInBytes": 30, "Height": 4, "bytes": 120},
        "hipMemset3DAsync": {"ptr": "0xd", "pitch": 64, "value": -1, "width": 30, "height": 4,
            "stream": "0x5"},
        "hipMalloc3DArray": {"array": null, "width": 30, "height": 4, "depth": 2, "flags": 9},
        "hipIpcOpenMemHandle": {"devPtr": null, "flags": 9},
        "hsa_amd_memory_async_copy": {"dst": "0xd", "dst_agent": "0x1", "src": "0xc",
            "src_agent": "0x2", "size": 120, "completion_signal": "0x3"},
        "ncclCommInitRank": {"comm": null, "world_size": 8, "rank": 3},
        "ncclReduce": {"count": 10, "datatype": "bfloat16", "op": "max", "root": 3, "comm": "0xc",
            "stream": "0x5", "bytes": 20, "rank": null, "world_size": null, "group": null,
            "comm_id": null},
    });
    let decoded = printed.lines().map(|line| {
        let (name, words) = line.split_once(' ').unwrap();
        let words: Vec<u64> = words.split(' ').map(|word| word.parse().unwrap()).collect();
        let (slots, input) = words.split_at(Capture::MAX_SLOTS.into());
        let spec = spec(name);
        assert!(spec.capture.stream.is_none_or(|slot| slots[usize::from(slot)] == 5), "{name}");
        let slots = &slots[..spec.capture.slots.into()];
        (name, by_name(&spec, &Raw { slots, input: bytes(input), ..Raw::default() }, None))
    });
    assert_eq!(json!(decoded.collect::<BTreeMap<_, _>>()), expected);
}

#[test]
fn outputs_are_known_only_after_success() {
    let pitched = spec("hipMallocPitch");
    let raw = Raw { slots: &[8, 16, 100, 3], output: Some(bytes(&[0xa0, 256])), ..Raw::default() };
    let args = json!({"ptr": "0xa0", "pitch": 256, "width": 100, "height": 3, "bytes": 768});
    assert_eq!(by_name(&pitched, &raw, Some(0)), args);
    let args = json!({"ptr": null, "pitch": null, "width": 100, "height": 3, "bytes": null});
    assert_eq!(by_name(&pitched, &raw, Some(2)), args);
    assert_eq!(by_name(&pitched, &raw, None), args);

    let elapsed = spec("hipEventElapsedTime");
    let output = [1.5f32.to_bits().into(), 0];
    let raw = Raw { slots: &[8, 1, 2], output: Some(bytes(&output)), ..Raw::default() };
    assert_eq!(elapsed.args(&raw, Some(0))[0], Value::Signed(1_500_000));
    assert_eq!(elapsed.args(&raw, Some(600))[0], Value::Unknown);
    assert_eq!(elapsed.args(&Raw { slots: &[0, 1, 2], ..raw }, Some(0))[0], Value::Unknown);
}

#[test]
fn narrow_values_ignore_the_rest_of_their_register() {
    let junk = 0xdead_beef << 32;
    let copy = spec("hipMemcpy");
    let Role::Copy(CopyArgs { direction, .. }) = copy.role else { panic!() };
    let direction = |kind| {
        direction.of(&copy.args(&Raw { slots: &[1, 2, 3, junk | kind], ..Raw::default() }, None))
    };
    assert_eq!([2, 4, 77].map(direction), [Some(Direction::DeviceToHost), None, None]);
    assert_eq!(copy.result(junk | 2), Some(2));
    assert_eq!(spec("roctxRangePop").result(u32::MAX.into()), Some(-1));
    assert_eq!(spec("hsa_signal_load_relaxed").result(1 << 40), Some(1 << 40));
    assert_eq!(spec("hsa_signal_store_relaxed").result(7), None);
}

#[test]
fn a_cut_text_says_so() {
    let push = spec("roctxRangePushA");
    let text = |input, input_cut| {
        by_name(&push, &Raw { slots: &[1], input, input_cut, output: None }, None)["message"].take()
    };
    assert_eq!(text(b"a\xffb", false), "a\u{fffd}b");
    assert_eq!(text(b"caf\xc3", true), "caf…");
    assert_eq!(text(b"", false), json!(null));
}

#[test]
fn an_ioctl_reads_inputs_at_entry_and_outputs_at_exit() {
    let allocate = ioctl(0x16);
    let entry = [0x7000, 4096, 0, 0, 0xc000_0001 << 32 | 24248];
    let exit = [0, 0, 0xabc, 0, 0];
    let raw = Raw { input: bytes(&entry), output: Some(bytes(&exit)), ..Raw::default() };
    let args = json!({"va_addr": "0x7000", "size": 4096, "handle": "0xabc", "gpu_id": 24248,
        "flags": 0xc000_0001u32, "space": "device"});
    assert_eq!(by_name(&allocate, &raw, Some(0)), args);
    assert_eq!(by_name(&allocate, &raw, Some(-12))["handle"], json!(null));
    let Role::Allocate { space, .. } = allocate.role else { panic!() };
    assert_eq!(space.of(&allocate.args(&raw, Some(0))), Some(Space::Device));
}

#[test]
fn property_any_bytes_decode_to_one_value_for_each_name() {
    for seed in cases(20) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for spec in all() {
            let words: Vec<u64> = (0..21).map(|_| rng.u64(..) >> rng.u32(..64)).collect();
            let raw = Raw {
                slots: &words[..rng.usize(..=12)],
                input: &bytes(&words)[..rng.usize(..=168)],
                input_cut: rng.bool(),
                output: Some(&bytes(&words)[..rng.usize(..=96)]),
            };
            assert_eq!(spec.args(&raw, Some(0)).len(), spec.function.params.len(), "seed {seed}");
        }
    }
}

#[test]
fn a_stream_is_found_inside_a_launch_s_config() {
    for name in ["hipLaunchKernelExC", "hipDrvLaunchKernelEx"] {
        assert_eq!(spec(name).capture.stream, Some(tracer_common::maps::IN_INPUT | 4), "{name}");
    }
}
