//! NVIDIA's `libnvcuvid`, which drives the card's JPEG engines. Most workers never load it.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;
use remoting_cuda::Status;
use remoting_cuda::jpeg::slot::{CREATE_DECODER, DESTROY_DECODER};
use remoting_cuda::jpeg::{TABLE_SLOTS, TABLE_SYMBOL};

type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64) -> u32;
type Table = [Option<Function>; TABLE_SLOTS];

static DECODERS: AtomicUsize = AtomicUsize::new(0);

fn load() -> Result<Table, libloading::Error> {
    let mut table = [None; TABLE_SLOTS];
    // SAFETY: this is part of the system's driver, whose initialisers are meant to be run. The
    // function writes at most that many slots, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new("libnvcuvid.so.1")?));
        library.get::<unsafe extern "C" fn(&mut Table)>(TABLE_SYMBOL.as_bytes())?(&mut table);
    }
    Ok(table)
}

/// # Safety
/// The words must be that slot's arguments: the library's own handles, and pointers that lead to
/// all that it will read or write.
pub unsafe fn call(slot: usize, [a, b, c, d, e]: [u64; 5]) -> Result<(), Status> {
    static TABLE: OnceLock<Option<Table>> = OnceLock::new();
    let table = TABLE.get_or_init(|| load().ok()).as_ref().ok_or(Status::NOT_FOUND)?;
    let function = table[slot].ok_or(Status::NOT_SUPPORTED)?;
    // SAFETY: the caller's. A function ignores arguments past its own.
    Status::check(unsafe { function(a, b, c, d, e) })?;
    match slot {
        CREATE_DECODER => _ = DECODERS.fetch_add(1, Ordering::Relaxed),
        DESTROY_DECODER => _ = DECODERS.fetch_sub(1, Ordering::Relaxed),
        _ => {}
    }
    Ok(())
}

/// How many have been made and not destroyed.
pub fn decoders() -> usize {
    DECODERS.load(Ordering::Relaxed)
}
