//! The call table. What is not in it is not served.
//!
//! ```text
//! Forwarded(Queued, Work) cuMemsetD8Async 3020 +ptsz
//!     (target: span(count, 1), value: U8, count: U64, stream: STREAM);
//! ```
//!
//! This row says that the guest sends the call as it is ([`Side`]), need not wait for it once it
//! has succeeded ([`Mode`]), and that it takes time on the GPU ([`Cost`]). CUDA 3.2 brought this
//! form of it, and it has a per-thread-stream twin whose name ends in `_ptsz`. The driver writes
//! `count` bytes at `target`, so the worker checks that those are the guest's.
//!
//! Each row becomes a static, and a module of the same name with a [`Slot`] for each argument. The
//! guest's entry points, the worker's decoder and the manual are all made from the rows.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use crate::param::{Kind, Param, Slot};

#[derive(Debug)]
pub struct Call {
    pub symbol: &'static str,
    /// The call's number on the wire. It comes from the symbol, so adding rows renumbers nothing.
    pub op: u32,
    pub side: Side,
    pub mode: Mode,
    pub cost: Cost,
    pub since: u32,
    pub per_thread_suffix: Option<&'static str>,
    pub params: &'static [Param],
    pub depends: Depends,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Sent as it is.
    Forwarded,
    /// The guest has code of its own for it, which may send it.
    Adapted,
    /// Never sent: the guest answers it, or turns it into other calls.
    Local,
    /// Sent, but no part of CUDA.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The guest waits for the reply.
    Waits,
    /// Once these arguments have succeeded, the guest no longer waits.
    Queued,
    /// Once these arguments have succeeded, the guest repeats the reply itself.
    Cached,
    /// As `Waits`, and whatever had succeeded must be tried again.
    ChangesObjects,
    /// As `Waits`, and whatever had succeeded with an address must be tried again.
    ChangesAddresses,
}

/// What a call takes from the card. Every row that reaches the worker must say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Free,
    /// Time on the GPU, which counts against the vGPU's share. Copies are work too.
    Work,
    /// As many bytes of device memory as this argument says.
    Allocates(Slot),
    /// Device memory, of an amount that only the driver knows.
    MayAllocate,
}

/// A row as a type, against which the compiler can check a call's arguments.
pub trait Signature {
    const OP: u32;
    const PARAMS: &[Param];
}

/// The state, beyond the set of live objects, that a call's result depends on.
#[derive(Clone, Copy, Debug)]
pub struct Depends {
    pub on_memory: bool,
    pub on_kernels: bool,
    pub on_capture: bool,
    pub on_events: bool,
}

impl Depends {
    const fn of(mut params: &[Param]) -> Self {
        let mut depends =
            Self { on_memory: false, on_kernels: false, on_capture: false, on_events: false };
        while let [param, rest @ ..] = params {
            match param {
                Param::Address | Param::Memory(_) => depends.on_memory = true,
                Param::Handle(Kind::Function | Kind::Kernel) => depends.on_kernels = true,
                Param::Handle(Kind::Stream) => depends.on_capture = true,
                Param::Handle(Kind::Event) | Param::Gone(Kind::Event) => depends.on_events = true,
                _ => {}
            }
            params = rest;
        }
        depends
    }
}

/// The name that `cuGetProcAddress` knows a symbol by: `cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`.
pub fn base_name(symbol: &str) -> &str {
    symbol.split('_').next().unwrap_or(symbol)
}

/// FNV-1a.
const fn op(symbol: &str) -> u32 {
    let (mut hash, mut bytes) = (0x811c_9dc5_u32, symbol.as_bytes());
    while let [byte, rest @ ..] = bytes {
        hash = (hash ^ *byte as u32).wrapping_mul(0x0100_0193);
        bytes = rest;
    }
    hash
}

macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        $side:ident $(($mode:ident, $cost:expr))? $symbol:ident
        $($since:literal)? $(+ $suffix:ident)?
        ($($arg:ident: $param:expr),* $(,)?);
    )*) => {
        $(
            pub mod $symbol {
                #[allow(unused_imports)]
                use $crate::calls::vocabulary::*;

                calls!(@slots 0; $($arg)*);
                pub(super) const PARAMS: &[$crate::param::Param] = &[$($param),*];
                pub(super) const SENDING: ($crate::calls::Mode, $crate::calls::Cost) =
                    calls!(@sending $side $($mode, $cost)?);

                pub struct Row;

                impl $crate::calls::Signature for Row {
                    const OP: u32 = $crate::calls::op(stringify!($symbol));
                    const PARAMS: &[$crate::param::Param] = PARAMS;
                }
            }

            $(#[$doc])*
            pub static $symbol: super::Call = super::Call {
                symbol: stringify!($symbol),
                op: super::op(stringify!($symbol)),
                side: super::Side::$side,
                mode: $symbol::SENDING.0,
                cost: $symbol::SENDING.1,
                since: calls!(@since $($since)?),
                per_thread_suffix: calls!(@suffix $($suffix)?),
                params: $symbol::PARAMS,
                depends: super::Depends::of($symbol::PARAMS),
            };
        )*

        pub(super) static ROWS: &[&super::Call] = &[$(&$symbol),*];
    };
    (@slots $index:expr;) => {};
    (@slots $index:expr; $first:ident $($rest:ident)*) => {
        pub const $first: $crate::param::Slot = $crate::param::Slot($index);
        calls!(@slots $index + 1; $($rest)*);
    };
    (@sending Local) => { ($crate::calls::Mode::Waits, Free) };
    (@sending $side:ident $mode:ident, $cost:expr) => { ($crate::calls::Mode::$mode, $cost) };
    (@since) => { 0 };
    (@since $since:literal) => { $since };
    (@suffix) => { None };
    (@suffix $suffix:ident) => { Some(stringify!($suffix)) };
}

mod arrays;
mod contexts;
mod copies;
mod graphs;
mod jpeg;
mod launches;
mod memory;
mod modules;
mod sharing;
mod streams;
mod unserved;
mod vocabulary;

pub use arrays::*;
pub use contexts::*;
pub use copies::*;
pub use graphs::*;
pub use jpeg::*;
pub use launches::*;
pub use memory::*;
pub use modules::*;
pub use sharing::*;
pub use streams::*;
pub use unserved::unserved;

/// The rows of the driver API, under the headings that the manual gives them.
pub fn families() -> [(&'static str, &'static [&'static Call]); 9] {
    [
        ("Devices and contexts", contexts::ROWS),
        ("Modules, libraries and linking", modules::ROWS),
        ("Memory", memory::ROWS),
        ("Copies and fills", copies::ROWS),
        ("Arrays, textures and surfaces", arrays::ROWS),
        ("Sharing between processes", sharing::ROWS),
        ("Streams and events", streams::ROWS),
        ("Kernels, occupancy and tensor maps", launches::ROWS),
        ("Graphs", graphs::ROWS),
    ]
}

pub fn all() -> impl Iterator<Item = &'static Call> {
    families().into_iter().flat_map(|(_, rows)| rows).chain(jpeg::ROWS).copied()
}
