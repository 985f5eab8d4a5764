//! The language of the call table: what an argument can be.

/// The most arguments that a call has.
pub const MOST: usize = 16;

/// An argument's position in its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub usize);

/// The kinds of object that the driver hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Context,
    Module,
    Library,
    Function,
    Kernel,
    Linker,
    Stream,
    Event,
    Pool,
    Allocation,
    Graph,
    Node,
    Executable,
    UserObject,
    Array,
    Mipmap,
    TextureReference,
    SurfaceReference,
    /// This and the rest are `libnvcuvid`'s.
    Decoder,
    Bitstream,
    DecoderSurface,
    Fence,
}

#[derive(Clone, Copy, Debug)]
pub enum Param {
    /// A number of this many bytes.
    Number(u8),
    /// A 32-bit number from this list. Others would change what the call's pointers mean.
    OneOf(&'static [u32]),
    Handle(Kind),
    /// A handle that the call destroys.
    Gone(Kind),
    /// An address that the driver looks up and never follows.
    Address,
    /// An address that the driver reads or writes through, so it must be the guest's.
    Memory(Span),
    /// A pointer that means something only in the guest. It never reaches the driver.
    Opaque,
    /// 64 bytes that are passed by value, and so on the stack. Only a `Local` row can have them.
    IpcHandle,
    /// A string, with its NUL.
    Text,
    Pointer {
        flow: Flow,
        layout: &'static Layout,
        count: Count,
    },
    /// Bytes of any length, which go straight into the ring. Always last.
    Payload,
    /// Bytes of any length that come back. It follows every other output.
    Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    In,
    /// Written when the call succeeds.
    Out,
    /// As `Out`, for a handle to an object that the call made.
    New,
    /// Written back whatever the result.
    Both,
}

#[derive(Clone, Copy, Debug)]
pub enum Count {
    Fixed(u64),
    Of(Slot),
    /// The 64-bit number that another argument points to.
    PointedToBy(Slot),
    Computed(Slot, fn(u64) -> u64),
}

/// How far the driver reaches from an address.
#[derive(Clone, Copy, Debug)]
pub enum Span {
    Bytes(u64),
    Elements { count: Slot, bytes: u64 },
    Rows { pitch: Slot, width: Slot, height: Slot, bytes: u64 },
}

impl Span {
    pub fn bytes(self, words: &[u64]) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Elements { count, bytes } => words[count.0].checked_mul(bytes),
            Self::Rows { pitch, width, height, bytes } => {
                rows(words[pitch.0], words[width.0].checked_mul(bytes)?, words[height.0])
            }
        }
    }
}

/// The most that `height` rows can span. The driver may take a pitch of zero for their width.
pub fn rows(pitch: u64, width: u64, height: u64) -> Option<u64> {
    match (width, height) {
        (0, _) | (_, 0) => Some(0),
        _ => pitch.max(width).checked_mul(height - 1)?.checked_add(width),
    }
}

/// What a pointer points to.
#[derive(Debug)]
pub struct Layout {
    pub bytes: u64,
    /// The offsets of handles that the guest gives.
    pub given: &'static [(usize, Kind)],
    /// The offsets of handles that the driver returns.
    pub returned: &'static [(usize, Kind)],
    /// The offsets of words that are cleared in both directions.
    pub cleared: &'static [usize],
    pub rule: Rule,
}

/// What the worker must check or rewrite in a structure, beyond its handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    None,
    Copy3d,
    /// A copy of which only the target counts.
    CopyTarget,
    Memset,
    LaunchAttribute,
    MemoryOperation,
    /// What a texture or a surface reads: an array, or a range of device memory.
    Resource,
    /// A function of the guest's, and its argument.
    Callback,
    /// A location, which must be the device: the host's memory is not for sale.
    OnDevice,
    /// The properties of an allocation, which must be the device's and not managed.
    DeviceAllocation,
    /// A picture for a JPEG engine, whose tables must fit the engine's.
    Picture,
    /// A question about the JPEG engines, and no others.
    JpegLimits,
}

impl Layout {
    pub const fn plain(bytes: u64) -> Self {
        Self { bytes, given: &[], returned: &[], cleared: &[], rule: Rule::None }
    }

    /// Whether the bytes mean the same to the guest and the driver.
    #[inline]
    pub const fn is_plain(&self) -> bool {
        self.returned.is_empty() && self.cleared.is_empty() && matches!(self.rule, Rule::None)
    }

    #[inline]
    pub fn size(&self) -> usize {
        remoting_transport::address::size(self.bytes)
    }
}

impl Param {
    /// The part of a register that holds this argument.
    #[inline]
    pub fn narrow(&self, word: u64) -> u64 {
        match *self {
            Self::Number(bytes) => word & (u64::MAX >> (64 - 8 * u32::from(bytes))),
            Self::OneOf(_) => word & 0xffff_ffff,
            _ => word,
        }
    }
}

impl Count {
    /// `word` gives another argument, and `pointee` what another argument points to.
    #[inline]
    pub fn resolve(self, word: impl Fn(Slot) -> u64, pointee: impl Fn(Slot) -> u64) -> u64 {
        match self {
            Self::Fixed(count) => count,
            Self::Of(slot) => word(slot),
            Self::PointedToBy(slot) => pointee(slot),
            Self::Computed(slot, compute) => compute(word(slot)),
        }
    }
}
