//! A simulated CUDA driver, for tests only.
//!
//! Its device memory is ordinary memory and its GPU is a thread that runs streams' work in
//! order. Like NVIDIA's driver it follows any pointer or handle that it is given, so only the
//! worker's checks stand between it and a hostile guest.
#![allow(unsafe_code, non_snake_case)]

/// Exports a function under each of the names. Its body returns a `CUresult`.
macro_rules! exports {
    ($($($name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@each ($($arguments)*) $body $($name)+);)*
    };
    (@each $arguments:tt $body:block $($name:ident)+) => {
        $(#[unsafe(no_mangle)] unsafe extern "C" fn $name $arguments -> u32 $body)+
    };
}

mod arrays;
mod checkpoint;
mod device;
mod graphs;
mod jpeg;
mod kernel_driver;
mod kernels;
mod memory;
mod meter;
mod nvml;
mod queue;
mod rogue;
mod sabotage;
mod virtual_memory;

pub use device::{MEMORY_BYTES, NAME};
pub use rogue::{PRIVATE_DIRECTORY, TRESPASSES};
pub use sabotage::Sabotage;

fn put<T>(out: Option<&mut T>, value: T) -> u32 {
    out.map_or(1, |out| {
        *out = value;
        0
    })
}
