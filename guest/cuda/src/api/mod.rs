//! The calls that the table marks `Local` or `Adapted`, under their own names.
#![allow(non_snake_case, clippy::too_many_arguments)]

mod batches;
mod capture;
mod contexts;
mod copies;
mod graphs;
mod hints;
mod host_memory;
mod jit;
mod jpeg;
mod launches;
mod managed;
mod modules;
mod pointers;
mod pools;
mod shape;
mod sharing;
mod staged_nodes;
mod start;
mod tables;
mod transfer;

pub use batches::*;
pub use capture::*;
pub use contexts::*;
pub use copies::*;
pub use graphs::*;
pub use hints::*;
pub use host_memory::*;
pub use launches::*;
pub use managed::*;
pub use modules::*;
pub use pointers::*;
pub use pools::*;
pub use sharing::*;
pub use staged_nodes::*;
pub use start::*;
pub use tables::{cuGetExportTable, refuse_slot};
