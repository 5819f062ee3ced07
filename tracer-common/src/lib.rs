//! What the BPF programs and the collector share.
#![no_std]
