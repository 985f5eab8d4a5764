//! What nvJPEG tells the card's JPEG engines, through undocumented functions of `libnvcuvid`.
//!
//! NVIDIA publishes no header for these. The layouts are those that nvJPEG 11.9 to 13.3 use.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Status;

/// The function of `libnvcuvid.so.1` that fills in a table of the others.
pub const TABLE_SYMBOL: &str = "__std_2U4S4U_X08";
pub const TABLE_SLOTS: usize = 32;
/// Of that table. nvJPEG might use unknown slots if it were told of a later one.
pub const LATEST_VERSION: u32 = 0x102;

pub mod slot {
    pub const VERSION: usize = 0;
    pub const CREATE_DECODER: usize = 1;
    pub const DESTROY_DECODER: usize = 2;
    pub const GET_DECODER_LIMITS: usize = 3;
    pub const CREATE_BITSTREAM: usize = 4;
    pub const DESTROY_BITSTREAM: usize = 5;
    pub const LOCATE_BITSTREAM: usize = 6;
    pub const CREATE_SURFACE: usize = 7;
    pub const DESTROY_SURFACE: usize = 8;
    pub const LOCATE_SURFACE: usize = 9;
    pub const DECODE: usize = 10;
    pub const DECODE_BATCH: usize = 11;
    pub const CREATE_FENCE: usize = 12;
    pub const DESTROY_FENCE: usize = 13;
    pub const WAIT_FOR_FENCE: usize = 14;
    pub const SIGNAL_FENCE: usize = 15;
    pub const COUNT_ENGINES: usize = 17;
    pub const GET_LIMITS: usize = 18;
    pub const DECODE_ON_ENGINE: usize = 19;
    /// Only in [`GUEST_TABLE`](super::GUEST_TABLE): reports the function that it is given the name of.
    pub const REFUSE: usize = super::TABLE_SLOTS;
}

/// The guest's `libnvcuvid` gets its functions from `cuGetExportTable`, under this id of ours.
pub const GUEST_TABLE: u128 = 0x6a706567_5b1e_4c07_9d42_e3a86f10c7b9;

/// The same functions can also drive the video decoder, which is not served.
pub const JPEG_ENGINE: u32 = 1;
pub const MOST_ENGINES: u32 = 8;
/// A batch's count of pictures shares a word with its engine.
pub const COUNT_BITS: u32 = 24;

const MOST_HUFFMAN_CODES: u32 = 162;
const MOST_COMPONENTS: u8 = 3;
const TABLES_OF_A_KIND: u8 = 4;
const SUBSAMPLINGS: u32 = 8;

/// One picture to decode, from a bitstream into a surface.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Picture {
    pub size: [u32; 2],
    pub bitstream: u64,
    pub bitstream_bytes: u32,
    scans: [u32; 2],
    unused_before_surface: [u8; 12],
    pub surface: u64,
    format: u32,
    unused_before_tables: [u8; 124],
    pub huffman: [HuffmanTable; 2 * TABLES_OF_A_KIND as usize],
    pub components: [Component; 4],
    quantisation: [[u16; 64]; TABLES_OF_A_KIND as usize],
    blocks: [u32; 3],
    pub component_count: u8,
    flags: [u8; 3],
    pub subsampling: u32,
    colours_and_scale: [u32; 10],
    pub unused: [u8; 1572],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct HuffmanTable {
    pub codes_by_length: [u8; 16],
    values: [u8; 224],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Component {
    sampling: [u8; 2],
    /// Its quantisation table, and its two Huffman tables.
    pub tables: [u8; 3],
    other: [u8; 3],
}

/// The limits of the engines for one subsampling. The caller gives the first two fields.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Limits {
    pub engine: u32,
    pub subsampling: u32,
    pub limits: [u32; 22],
}

const _: () = assert!(size_of::<Picture>() == 4272 && size_of::<Limits>() == 96);

impl Picture {
    /// The library takes these counts and indexes on trust, and would overrun its own tables.
    pub fn check(&self) -> Result<(), Status> {
        let codes = |it: &HuffmanTable| it.codes_by_length.map(u32::from).iter().sum::<u32>();
        let used = self.components.iter().take(self.component_count.into());
        if self.component_count > MOST_COMPONENTS
            || self.subsampling >= SUBSAMPLINGS
            || used.flat_map(|it| it.tables).any(|table| table >= TABLES_OF_A_KIND)
            || self.huffman.iter().any(|table| codes(table) > MOST_HUFFMAN_CODES)
        {
            return Err(Status::INVALID_VALUE);
        }
        // A later library might keep a pointer there.
        let unused = [&self.unused_before_surface[..], &self.unused_before_tables, &self.unused];
        let is_known = unused.into_iter().flatten().all(|&byte| byte == 0);
        if is_known { Ok(()) } else { Err(Status::NOT_SUPPORTED) }
    }
}

impl Limits {
    pub fn check(&self) -> Result<(), Status> {
        let is_known = self.engine == JPEG_ENGINE && self.subsampling < SUBSAMPLINGS;
        if is_known { Ok(()) } else { Err(Status::NOT_SUPPORTED) }
    }
}
