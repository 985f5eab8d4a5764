//! `libcuda.so.1` for a guest with a remoted vGPU.
//!
//! NVIDIA's runtime and libraries run unchanged on top of it. Each entry point is generated from
//! the call table (`entry`) and either forwards its arguments or has code in `api`. `caller`
//! decides whether a call must wait for the worker, from what `knowledge` holds.

#[macro_use]
mod report;

mod api;
mod caller;
mod entry;
mod foreign;
mod fork;
mod grids;
mod knowledge;
mod lane;
mod link;
mod managed;
mod pages;
mod parallel;
mod passed;
mod pinned;
mod registered;
mod session;
mod space;
mod thread;
mod uncached;

type Done = Result<(), remoting_cuda::Status>;
