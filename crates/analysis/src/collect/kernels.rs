//! The kernels of a file, by symbol.

use std::sync::Arc;

use hsatrace_trace::Kernel;

use crate::{
    is_communication,
    registry::{AddressCache, Registry},
};

const MAX_NAME_BYTES: usize = 24 << 20;

/// A kernel's names. The default stands for those that could not be named.
#[derive(Debug, Default)]
pub struct KernelName {
    pub symbol: Option<String>,
    pub kernel: Option<String>,
    pub communication: bool,
}

impl KernelName {
    pub fn shown(&self) -> &str {
        self.kernel.as_deref().unwrap_or(UNNAMED)
    }
}

/// What stands for the name of a kernel that has none.
pub const UNNAMED: &str = "[unnamed]";

#[derive(Default)]
pub struct Kernels {
    pub names: Registry<String, Arc<KernelName>, { 1 << 16 }>,
    cache: AddressCache<Kernel>,
    name_bytes: usize,
}

impl Kernels {
    #[inline]
    pub fn id(&mut self, kernel: Option<&Arc<Kernel>>) -> Option<usize> {
        let Some(kernel) = kernel else { return self.names.id("", Arc::default) };
        self.cache.id(kernel, || {
            if self.name_bytes > MAX_NAME_BYTES {
                return self.names.find(kernel.symbol.as_str());
            }
            self.names.id(kernel.symbol.as_str(), || {
                self.name_bytes += kernel.symbol.len() + kernel.kernel.len();
                Arc::new(KernelName {
                    symbol: Some(kernel.symbol.clone()),
                    kernel: Some(kernel.kernel.clone()),
                    communication: is_communication(&kernel.kernel),
                })
            })
        })
    }
}
