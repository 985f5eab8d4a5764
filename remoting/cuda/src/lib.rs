//! CUDA's driver API, as a guest and its worker agree on it.
//!
//! The table in [`calls`] says which calls exist and what their arguments mean. Both ends are
//! driven by it.

pub mod calls;
pub mod constants;
pub mod image;
pub mod jpeg;
pub mod param;
mod request;
mod status;
pub mod structs;
pub mod wire;

pub use request::Request;
pub use status::Status;
