//! The words that rows are written in.

use std::mem::offset_of;

pub use crate::calls::Cost::*;
pub use crate::constants::*;
use crate::jpeg::{JPEG_ENGINE, Limits, Picture};
pub use crate::param::Count::{Computed, Fixed, Of, PointedToBy};
pub use crate::param::Kind::*;
pub use crate::param::Param::{
    Address, Answer, Gone, Handle, IpcHandle, OneOf, Opaque, Payload, Text,
};
use crate::param::{Count, Flow, Kind, Layout, Param, Rule, Slot, Span};
use crate::structs::*;

pub const U8: Param = Param::Number(1);
pub const U16: Param = Param::Number(2);
pub const U32: Param = Param::Number(4);
pub const U64: Param = Param::Number(8);
pub const STREAM: Param = Handle(Stream);
pub const TEXTURE_REFERENCE: Param = Handle(TextureReference);

pub const OUT32: Param = out(&INT);
pub const OUT64: Param = out(&LONG);

/// The attributes of streams and kernel nodes that hold no handle.
pub const PLAIN_ATTRIBUTE: Param = OneOf({
    use launch_attribute::*;
    &[
        ACCESS_POLICY_WINDOW,
        COOPERATIVE,
        SYNCHRONIZATION_POLICY,
        CLUSTER_DIMENSION,
        CLUSTER_SCHEDULING_POLICY_PREFERENCE,
        PROGRAMMATIC_STREAM_SERIALIZATION,
        PRIORITY,
        MEM_SYNC_DOMAIN_MAP,
        MEM_SYNC_DOMAIN,
        PREFERRED_CLUSTER_DIMENSION,
        PREFERRED_SHARED_MEMORY_CARVEOUT,
        NVLINK_UTIL_CENTRIC_SCHEDULING,
    ]
});
/// The driver's managed memory is outside the quota, so a worker makes none.
pub const PINNED: Param = OneOf(&[allocation_type::PINNED]);

// The sizes of structures that nobody here looks inside. The tests check each against its uses.
pub const BYTE: Layout = Layout::plain(1);
pub const INT: Layout = Layout::plain(4);
pub const LONG: Layout = Layout::plain(8);
pub const UUID: Layout = Layout::plain(16);
pub const PAIR: Layout = Layout::plain(16);
pub const ACCESS: Layout = Layout::plain(12);
pub const EDGE: Layout = Layout::plain(8);
pub const ATTRIBUTE_VALUE: Layout = Layout::plain(64);
pub const TENSOR_MAP: Layout = Layout::plain(128);
pub const PROPERTIES: Layout = Layout::plain(56);
pub const FLAT_ARRAY_SHAPE: Layout = Layout::plain(24);
pub const SPARSE_PROPERTIES: Layout = Layout::plain(48);
pub const REQUIREMENTS: Layout = Layout::plain(32);
pub const TEXTURE: Layout = Layout::plain(104);
pub const RESOURCE_VIEW: Layout = Layout::plain(112);
pub const IPC_HANDLE: Layout = Layout::plain(64);
pub const TOKEN: Layout = Layout::plain(16);

const fn layout<T>(rule: Rule) -> Layout {
    Layout { rule, ..Layout::plain(size_of::<T>() as u64) }
}

pub const NODE: &Layout = handle(Node);
pub const GEOMETRY: Layout = layout::<Geometry>(Rule::None);
pub const ARRAY_SHAPE: Layout = layout::<ArrayShape>(Rule::None);
pub const RESOURCE: Layout = layout::<Resource>(Rule::Resource);
pub const MEMORY_OPERATION: Layout = Layout {
    cleared: &[offset_of!(MemoryOperation, alias)],
    ..layout::<MemoryOperation>(Rule::MemoryOperation)
};
pub const ATTRIBUTE: Layout = layout::<LaunchAttribute>(Rule::LaunchAttribute);
pub const MEMSET: Layout = layout::<Memset>(Rule::Memset);
pub const CALLBACK: Layout = layout::<[u64; 2]>(Rule::Callback);
pub const COPY: Layout = Layout {
    cleared: &[offset_of!(Copy3d, source.context), offset_of!(Copy3d, target.context)],
    ..layout::<Copy3d>(Rule::Copy3d)
};
pub const SHAPED_UPLOAD: Layout = Layout { rule: Rule::CopyTarget, ..COPY };
pub const DEVICE_LOCATION: Layout = layout::<Location>(Rule::OnDevice);
pub const ALLOCATION: Layout = Layout {
    cleared: &[offset_of!(AllocationProperties, windows_only)],
    ..layout::<AllocationProperties>(Rule::DeviceAllocation)
};
/// Asking about a location takes nothing from it.
pub const GRANULARITY_QUESTION: Layout = Layout { rule: Rule::None, ..ALLOCATION };
pub const POOL: Layout = Layout { bytes: size_of::<PoolProperties>() as u64, ..ALLOCATION };
/// With one device there is nobody else to give access to, so that list is cleared.
pub const ALLOCATION_NODE: Layout = Layout {
    cleared: &[
        offset_of!(AllocationNode, pool.start.windows_only),
        offset_of!(AllocationNode, access),
        offset_of!(AllocationNode, access_count),
    ],
    ..layout::<AllocationNode>(Rule::DeviceAllocation)
};
pub const INSTANTIATION: Layout = Layout {
    given: &[(offset_of!(Instantiation, upload_stream), Stream)],
    returned: &[
        (offset_of!(Instantiation, upload_stream), Stream),
        (offset_of!(Instantiation, failed_node), Node),
    ],
    ..layout::<Instantiation>(Rule::None)
};
pub const UPDATE_RESULT: Layout = Layout {
    returned: &[
        (offset_of!(UpdateResult, failed_node), Node),
        (offset_of!(UpdateResult, failed_from), Node),
    ],
    ..layout::<UpdateResult>(Rule::None)
};

pub const JPEG: Param = OneOf(&[JPEG_ENGINE]);
/// A surface in any other format is an array, whose handle would come back in place of an address.
pub const LINEAR_FORMAT: Param = OneOf(&[1, 2, 4, 8, 0x10, 0x20, 0x40, 0x80, 0x100, 0x200, 0x400]);
pub const JPEG_LIMITS: Layout = layout::<Limits>(Rule::JpegLimits);
pub const PICTURE: Layout = Layout {
    given: &[
        (offset_of!(Picture, bitstream), Bitstream),
        (offset_of!(Picture, surface), DecoderSurface),
    ],
    ..layout::<Picture>(Rule::Picture)
};

pub const fn handle(kind: Kind) -> &'static Layout {
    macro_rules! layouts {
        ($($kind:ident)*) => {
            match kind {
                $($kind => &Layout {
                    bytes: 8,
                    given: &[(0, $kind)],
                    returned: &[(0, $kind)],
                    cleared: &[],
                    rule: Rule::None,
                },)*
            }
        };
    }
    layouts!(Context Module Library Function Kernel Linker Stream Event Pool Allocation Graph Node
        Executable UserObject Array Mipmap TextureReference SurfaceReference Decoder Bitstream
        DecoderSurface Fence)
}

pub const fn given(layout: &'static Layout) -> Param {
    given_array(layout, Fixed(1))
}

pub const fn given_array(layout: &'static Layout, count: Count) -> Param {
    Param::Pointer { flow: Flow::In, layout, count }
}

pub const fn out(layout: &'static Layout) -> Param {
    out_array(layout, Fixed(1))
}

pub const fn out_array(layout: &'static Layout, count: Count) -> Param {
    Param::Pointer { flow: Flow::Out, layout, count }
}

pub const fn both(layout: &'static Layout) -> Param {
    both_array(layout, Fixed(1))
}

pub const fn both_array(layout: &'static Layout, count: Count) -> Param {
    Param::Pointer { flow: Flow::Both, layout, count }
}

pub const fn new(kind: Kind) -> Param {
    Param::Pointer { flow: Flow::New, layout: handle(kind), count: Fixed(1) }
}

pub const fn found(kind: Kind) -> Param {
    out(handle(kind))
}

pub const fn cell(bytes: u64) -> Param {
    Param::Memory(Span::Bytes(bytes))
}

pub const fn span(count: Slot, bytes: u64) -> Param {
    Param::Memory(Span::Elements { count, bytes })
}

pub const fn rows(pitch: Slot, width: Slot, height: Slot, bytes: u64) -> Param {
    Param::Memory(Span::Rows { pitch, width, height, bytes })
}

pub fn less_one(rank: u64) -> u64 {
    rank.saturating_sub(1)
}

pub fn less_two(rank: u64) -> u64 {
    rank.saturating_sub(2)
}

/// A pool's three reuse policies are `int`s, and its sizes are wider.
pub fn pool_attribute_bytes(attribute: u64) -> u64 {
    if attribute < pool_attribute::RELEASE_THRESHOLD.into() { 4 } else { 8 }
}
