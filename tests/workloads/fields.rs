// Statics, and much inlined library code.
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

#[repr(C)]
pub struct Pair(pub AtomicU64, pub AtomicU64);

#[repr(C)]
pub struct Stats {
    pub hits: AtomicU64,
    pub pairs: [Pair; 1],
    pub last: Option<u64>,
}

mod cache {
    use super::*;
    pub static STATS: Stats =
        Stats { hits: AtomicU64::new(0), pairs: [Pair(AtomicU64::new(0), AtomicU64::new(0))], last: None };
}

fn main() {
    let stats = unsafe { std::ptr::read_volatile(&&cache::STATS) }; // keeps it in one piece
    let mut counts = BTreeMap::new();
    for word in std::env::args() {
        *counts.entry(word).or_insert(0) += stats.hits.fetch_add(1, Ordering::Relaxed);
    }
    println!("{:?}", counts);
}
