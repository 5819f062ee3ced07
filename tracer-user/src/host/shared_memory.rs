//! Memory that the kernel or a device writes while we read it.

use std::{io, os::fd::AsFd, ptr};

use bytemuck::Pod;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// A shared mapping of the start of a file.
pub struct SharedMemory {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    pub fn map(file: impl AsFd, bytes: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), bytes, protection, MapFlags::SHARED, file, 0) };
        Ok(Self { start: start?.cast(), bytes })
    }

    /// Panics unless a `T` at `offset` is aligned and inside the mapping.
    pub fn pointer<T>(&self, offset: usize) -> *mut T {
        assert!(offset.is_multiple_of(align_of::<T>()) && offset + size_of::<T>() <= self.bytes);
        self.start.wrapping_add(offset).cast()
    }

    pub fn read<T: Pod>(&self, offset: usize) -> T {
        // SAFETY: the pointer is aligned and in the mapping, and any bytes are a valid `T`.
        unsafe { self.pointer::<T>(offset).read_volatile() }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing refers into it.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}
