//! The installed ROCr, loaded at run time, with a count of the calls that are made of it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    ffi::{CStr, CString, c_void},
    ptr,
};

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;

const LIBRARY: &str = "libhsa-runtime64.so.1";

pub struct Runtime {
    library: *mut c_void,
    pub calls: RefCell<BTreeMap<String, u64>>,
}

/// A pointer as an argument.
pub fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

impl Runtime {
    /// Finds it as a program would, or else under `ROCM_PATH` or `/opt/rocm`.
    pub fn load() -> Result<Self> {
        let prefix = env::var("ROCM_PATH").unwrap_or("/opt/rocm".into());
        for path in [LIBRARY.to_owned(), format!("{prefix}/lib/{LIBRARY}")] {
            // SAFETY: the path ends in NUL.
            let library = unsafe { libc::dlopen(CString::new(path)?.as_ptr(), libc::RTLD_NOW) };
            if !library.is_null() {
                return Ok(Self { library, calls: RefCell::default() });
            }
        }
        bail!(
            "cannot load {LIBRARY}; install ROCm, or name its directory: sudo env \
             LD_LIBRARY_PATH=DIR hsatrace doctor --self-test"
        )
    }

    /// Calls a function whose arguments are all integers, pointers or handles.
    ///
    /// # Safety
    ///
    /// The arguments must be right for the function.
    pub unsafe fn value(&self, name: &str, arguments: &[u64]) -> Result<u64> {
        type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> u64;
        // SAFETY: the name ends in NUL, and the library stays loaded.
        let found = unsafe { libc::dlsym(self.library, CString::new(name)?.as_ptr()) };
        ensure!(!found.is_null(), "this ROCr has no {name}; use ROCm 5.2 or later");
        *self.calls.borrow_mut().entry(name.into()).or_default() += 1;
        let [a, b, c, d, e, f, g, h] = std::array::from_fn(|at| *arguments.get(at).unwrap_or(&0));
        // SAFETY: on x86-64 each such argument takes one word, and spare ones are ignored.
        Ok(unsafe { std::mem::transmute::<*mut c_void, Function>(found)(a, b, c, d, e, f, g, h) })
    }

    /// Like [`Self::value`], for a function that returns a status.
    ///
    /// # Safety
    ///
    /// As for [`Self::value`].
    pub unsafe fn call(&self, name: &str, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller's.
        let status = unsafe { self.value(name, arguments) }? as u32;
        let word = hsatrace_trace::status_name(hsatrace_trace::Domain::Hsa, status.into());
        ensure!(
            status == 0,
            "{name} gave {} ({status:#x}); check that `rocminfo` lists the GPUs",
            word.unwrap_or("an error")
        );
        Ok(())
    }

    /// Like [`Self::call`], for a function that fills in a `T` through its last argument.
    ///
    /// # Safety
    ///
    /// As for [`Self::value`].
    pub unsafe fn get<T: Pod>(&self, name: &str, arguments: &[u64]) -> Result<T> {
        let mut result = T::zeroed();
        // SAFETY: the caller's.
        unsafe { self.call(name, &[arguments, &[address(&raw mut result)]].concat()) }?;
        Ok(result)
    }

    pub fn agents(&self) -> Result<Vec<u64>> {
        extern "C" fn add(agent: u64, agents: &mut Vec<u64>) -> u32 {
            agents.push(agent);
            0
        }
        let mut agents = Vec::new();
        let arguments = [address(add as *const ()), address(ptr::from_mut(&mut agents))];
        // SAFETY: a callback and what it takes.
        unsafe { self.call("hsa_iterate_agents", &arguments) }?;
        Ok(agents)
    }

    /// An attribute of at most 64 bytes.
    pub fn attribute(&self, agent: u64, attribute: u64) -> Result<[u32; 16]> {
        // SAFETY: ROCr checks the agent, and none of its attributes is larger than this.
        let words: [u32; 64] = unsafe { self.get("hsa_agent_get_info", &[agent, attribute]) }?;
        Ok(std::array::from_fn(|index| words[index]))
    }

    /// Loads a code object, and returns the address of each kernel's descriptor.
    pub fn load_kernels(
        &self,
        agent: u64,
        image: &'static [u8],
        names: &[&str],
    ) -> Result<Vec<u64>> {
        const PROFILE: u64 = 4;
        const KERNEL_OBJECT: u64 = 22;
        let profile = self.attribute(agent, PROFILE)?[0].into();
        // SAFETY: as in hsa.h. The image lasts for ever, and the other addresses for the call.
        unsafe {
            let arguments = [address(image.as_ptr()), image.len() as u64];
            let reader = self.get("hsa_code_object_reader_create_from_memory", &arguments)?;
            let executable = self.get("hsa_executable_create_alt", &[profile, 0, 0])?;
            self.call("hsa_executable_load_agent_code_object", &[executable, agent, reader])?;
            self.call("hsa_executable_freeze", &[executable])?;
            let find = |name: &CStr| {
                let arguments = [executable, address(name.as_ptr()), address(&agent)];
                let symbol = self.get("hsa_executable_get_symbol_by_name", &arguments)?;
                self.get("hsa_executable_symbol_get_info", &[symbol, KERNEL_OBJECT])
            };
            names.iter().map(|name| find(&CString::new(format!("{name}.kd"))?)).collect()
        }
    }
}
