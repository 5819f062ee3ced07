//! Login names. One may have to come from a server, so the look-up is cached and has a timeout.

use rustc_hash::FxHashMap;

use crate::host::{
    clock::now_ns,
    timeout::{Source, read_with_timeout},
    users,
};

const MAX_USERS: usize = 4096;
/// How long a user stays nameless after a failed look-up. The server may only be slow to start.
const RETRY_NS: u64 = 60_000_000_000;
/// All look-ups share one source, under a pid that no process has.
const USER_DATABASE: Source = Source::Users;

/// By uid: the name, or else the time of the next look-up.
#[derive(Default)]
pub struct UserNames(FxHashMap<u32, Result<String, u64>>);

impl UserNames {
    pub fn get(&mut self, uid: u32) -> Option<String> {
        if self.0.len() == MAX_USERS {
            self.0.clear();
        }
        let known = self.0.entry(uid).or_insert(Err(0));
        if known.as_ref().is_err_and(|&retry_ns| now_ns() >= retry_ns) {
            let name = read_with_timeout(USER_DATABASE, move || users::name(uid));
            *known = name.ok().flatten().ok_or(now_ns() + RETRY_NS);
        }
        known.clone().ok()
    }
}
