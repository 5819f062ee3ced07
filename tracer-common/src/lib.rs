//! What the BPF programs and the collector share. Both are built from one commit, so nothing
//! here is a stable interface.
#![no_std]

pub mod aql;
pub mod cookie;
pub mod maps;
pub mod wire;
