//! Programs that go through the real guest libraries, agent, broker, supervisor and worker to a simulated
//! driver. Each test starts this executable again under `test-run`, where its body is the program.
#![allow(unsafe_code, clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[macro_use]
mod cuda;
#[macro_use]
mod rig;

mod arrays;
mod copies;
mod graphs;
mod holdings;
mod host;
mod host_memory;
mod hostile;
mod isolation;
mod jpeg;
mod launches;
mod lifetime;
mod memory;
mod released;
mod resizing;
mod restarts;
mod runs;
mod sharing;
mod standby;
mod surface;
mod swappable;
mod swapping;
mod tenant;
mod vms;
