use std::{arch::asm, fs, hint::black_box, io::Write, os::fd::AsRawFd, process, ptr, thread};

use hsatrace_trace::testing::cases;

use super::{
    names::Names,
    native::{MAX_DEPTH, Native, Walk},
    pages::Pages,
    symbols::Symbols,
    *,
};
use crate::process::{Memory, elf::Image};

fn ourselves() -> Arc<Target> {
    Arc::new(Target::open(process::id()).unwrap())
}

#[inline(never)]
fn innermost() -> (Registers, Vec<u8>) {
    let (ip, sp, bp): (u64, u64, u64);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
            out("rax") ip, out("rcx") sp, out("rdx") bp);
    }
    let target = ourselves();
    let end = maps::find(&maps::read(&target).unwrap(), sp).unwrap().range.end;
    let stack = target.read_many(sp, (end - sp).min(64 << 10) as usize).unwrap();
    (Registers { ip, sp, bp: Some(bp), is_return_address: false }, stack)
}

#[inline(never)]
fn recurse(depth: u32) -> (Registers, Vec<u8>) {
    black_box(if depth == 0 { innermost() } else { recurse(black_box(depth - 1)) })
}

fn captured(depth: u32) -> (Registers, Vec<u8>) {
    thread::spawn(move || recurse(depth)).join().unwrap()
}

fn libc_mapping(target: &Target) -> (Mapping, u64) {
    let maps = maps::read(target).unwrap();
    let code = maps::find(&maps, libc::getpid as *const () as u64).unwrap().clone();
    let base = maps.iter().find(|other| other.inode == code.inode).unwrap().range.start;
    (code, base)
}

#[test]
fn a_thread_is_unwound_to_its_first_frame_and_named() {
    let (registers, stack) = captured(3);
    let mut unwinder = Unwinder::new(ourselves());
    let unwound = unwinder.unwind(registers, &stack);
    let frames: Vec<_> = unwound.frames.iter().map(|it| unwinder.frame(it.address)).collect();
    assert!(!unwound.cut, "{frames:#?}");
    let is = |frame: &Frame, name| frame.function.as_ref().is_some_and(|it| it.contains(name));
    assert!(is(&frames[0], "innermost"), "{frames:#?}");
    assert_eq!(frames[1..].iter().take_while(|frame| is(frame, "recurse")).count(), 4);
    assert!(frames.last().unwrap().file.as_ref().unwrap().contains("libc.so"));
}

#[test]
fn a_short_copy_and_a_deep_stack_are_cut() {
    let mut unwinder = Unwinder::new(ourselves());
    let (registers, stack) = captured(3);
    let only_ip =
        Walk { frames: vec![Native { address: registers.ip, sp: registers.sp }], cut: true };
    assert_eq!(unwinder.unwind(registers, &stack[..0]), only_ip);
    let (registers, stack) = captured(300);
    let unwound = unwinder.unwind(registers, &stack);
    assert_eq!((unwound.frames.len(), unwound.cut), (MAX_FRAMES, true));
}

#[test]
fn an_address_in_no_symbol_has_no_name() {
    let target = ourselves();
    let (code, _) = libc_mapping(&target);
    let mut unwinder = Unwinder::new(target);
    // The PLT comes first.
    let frame = unwinder.frame(code.range.start);
    assert_eq!((frame.function, frame.offset), (None, Address(code.offset)));
    assert_eq!(unwinder.frame(8), Frame { offset: Address(8), ..Frame::default() });
    let getpid = libc::getpid as *const () as u64;
    assert!(unwinder.symbol_at(getpid).unwrap().ends_with("getpid"));
    assert_eq!(unwinder.symbol_at(getpid + 1), None);
}

#[test]
fn a_file_that_cannot_be_opened_is_read_from_memory() {
    let target = ourselves();
    let (mut code, base) = libc_mapping(&target);
    code.range.end += 1;
    code.path += " (deleted)";
    let loaded = Loaded::open(&target, &code, Some(base)).unwrap();
    let qsort = libc::qsort as *const () as u64;
    assert_eq!(loaded.symbol(qsort + 1), Some((1, "qsort".into())));
    assert!(matches!(loaded.rule(qsort), Some(Rule::Step(_))));
}

#[test]
fn an_absent_page_is_not_brought_in_for_want_of_its_file() {
    let target = ourselves();
    let (mut code, base) = libc_mapping(&target);
    let file = fs::File::open(&code.path).unwrap();
    let (bytes, flags) = (file.metadata().unwrap().len() as usize, libc::MAP_PRIVATE);
    // SAFETY: it makes a new mapping, which is read only through `/proc`.
    let copy =
        unsafe { libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ, flags, file.as_raw_fd(), 0) }
            as u64;
    code.range = code.range.start - base + copy..code.range.end - base + copy;
    code.path += " (deleted)";
    let (loaded, middle) = (
        Loaded::open(&target, &code, Some(copy)).unwrap(),
        code.range.start.midpoint(code.range.end),
    );
    // SAFETY: the pages are of that mapping.
    unsafe { libc::madvise(copy as *mut _, bytes, libc::MADV_DONTNEED) };
    assert!(!loaded.is_file() && !target.residence.has_page(middle));
    assert_eq!(Pages::new(&target, Some(loaded)).read::<u8>(middle), None);
    assert!(!target.residence.has_page(middle));
    // SAFETY: nothing refers to it any more.
    unsafe { libc::munmap(copy as *mut _, bytes) };
}

#[test]
fn the_native_stacks_that_are_kept_have_a_bound_together() {
    let mut names = Names::default();
    let deepest = Walk { frames: vec![Native { address: 1, sp: 1 }; MAX_DEPTH], cut: false };
    let mut keep = |_| {
        let mut walk = deepest.clone();
        names.keep(&mut walk);
        assert!(walk.cut == (walk.frames.len() < MAX_DEPTH) && !walk.frames.is_empty());
        walk.frames.capacity() * size_of::<Native>()
    };
    assert_eq!(keep(0), MAX_DEPTH * size_of::<Native>());
    assert!((1..64).map(keep).sum::<usize>() < 64 << 20);
}

#[test]
fn property_a_damaged_stack_gives_a_bounded_answer() {
    let mut unwinder = Unwinder::new(ourselves());
    let (registers, clean) = captured(20);
    for seed in cases(200) {
        let (mut random, mut stack) = (fastrand::Rng::with_seed(seed), clean.clone());
        for _ in 0..random.usize(..200) {
            stack[random.usize(..2048)] = random.u8(..);
        }
        let bp = random.bool().then(|| random.u64(..));
        let unwound = unwinder.unwind(Registers { bp, ..registers }, &stack);
        assert!((1..=MAX_FRAMES).contains(&unwound.frames.len()), "seed {seed}");
    }
}

#[test]
fn property_a_damaged_file_gives_an_answer_or_none() {
    let path = libc_mapping(&ourselves()).0.path.replace("libc.so.6", "libgcc_s.so.1");
    let (clean, mut answers) = (fs::read(path).unwrap(), 0);
    for seed in cases(100) {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), clean.clone());
        for _ in 0..random.usize(..2000) {
            bytes[random.usize(..clean.len())] = random.u8(..);
        }
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let Some(image) = Image::in_file(&bytes) else { continue };
        let symbols = Symbols::of_symtab(&file, &image.header).or(Symbols::of_dynsym(&image));
        for _ in 0..100 {
            let address = random.u64(..clean.len() as u64);
            answers += usize::from(rule::find(&image, address).is_some());
            let name = symbols.as_ref().and_then(|symbols| symbols.around(&bytes, address));
            assert!(name.is_none_or(|(_, name)| !name.is_empty()), "seed {seed}");
        }
    }
    assert!(answers > 0);
}

#[test]
fn a_walk_has_no_low_limit_and_needs_no_rbp() {
    let (registers, stack) = captured(300);
    let (mut unwinder, stack) = (Unwinder::new(ourselves()), Copied(registers.sp, &stack));
    let walk = unwinder.walk(registers, &stack);
    assert!(walk.frames.len() > 300 && !walk.cut);
    assert_eq!(unwinder.walk(Registers { bp: None, ..registers }, &stack), walk);
}

#[test]
fn two_walks_share_their_outer_frames_and_a_function_that_both_are_in() {
    let (registers, stack) = captured(5);
    let mut unwinder = Unwinder::new(ourselves());
    let walk = unwinder.walk(registers, &Copied(registers.sp, &stack));
    let with_third = |address| {
        let mut other = walk.clone();
        other.frames[2] = Native { address, ..other.frames[2] };
        other
    };
    assert_eq!(unwinder.shared(&walk, walk.clone()), walk);
    let further_on = with_third(walk.frames[2].address - 1);
    assert_eq!(unwinder.shared(&further_on, walk.clone()).frames, walk.frames[2..]);
    let elsewhere = with_third(libc::qsort as *const () as u64);
    assert_eq!(unwinder.shared(&elsewhere, walk.clone()).frames, walk.frames[3..]);
    assert_eq!(unwinder.shared(&Walk::NONE, walk.clone()), Walk::NONE);
}

#[test]
fn a_frame_s_depth_is_known_unless_it_varies() {
    // push rbp; mov rbp, rsp; push rbx; sub rsp, 0x18
    const PROLOGUE: &[u8] = b"\x55\x48\x89\xe5\x53\x48\x83\xec\x18";
    let at_end = |body: &[u8]| {
        let code = [PROLOGUE, body, b"\x0f\x05"].concat();
        depth::at(&code, 0x1000, 0x1000 + code.len() as u64 - 2)
    };
    assert_eq!(at_end(b""), Some(0x28));
    // je over; leave; ret
    assert_eq!(at_end(b"\x74\x02\xc9\xc3"), Some(0x28));
    // jmp rax
    assert_eq!(at_end(b"\xff\xe0"), Some(0x28));
    // je over; sub rsp, rax
    assert_eq!(at_end(b"\x74\x03\x48\x29\xc4"), None);
    // and rsp, -32
    assert_eq!(at_end(b"\x48\x83\xe4\xe0"), None);
    // again: push rax; jne again
    assert_eq!(at_end(b"\x50\x75\xfd"), None);
}

#[test]
fn property_any_code_has_a_depth_or_none() {
    for seed in cases(300) {
        let mut random = fastrand::Rng::with_seed(seed);
        let code: Vec<u8> = (0..random.usize(1..300)).map(|_| random.u8(..)).collect();
        depth::at(&code, 0x1000, 0x1000 + random.u64(..code.len() as u64));
        assert!(depth::cold_part(&code, 0).is_none_or(|at| at >= code.len() as u64), "seed {seed}");
    }
}
