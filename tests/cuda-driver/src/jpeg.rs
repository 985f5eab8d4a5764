//! `libnvcuvid`'s JPEG engines. To decode is to add the engine's number to each byte.

use std::slice;

use remoting_cuda::jpeg::slot::*;
use remoting_cuda::jpeg::{COUNT_BITS, LATEST_VERSION, Picture, TABLE_SLOTS};
use remoting_transport::address::size;

use crate::kernel_driver::Memory;
use crate::memory::{leave, map, pointer};
use crate::put;
use crate::queue::drain;

/// A bitstream or a surface.
struct Buffer {
    start: usize,
    bytes: usize,
}

/// A later one than any that is known.
extern "C" fn version(version: &mut u32) -> u32 {
    put(Some(version), LATEST_VERSION + 1)
}

extern "C" fn create_decoder(decoder: Option<&mut *mut u8>) -> u32 {
    put(decoder, Box::into_raw(Box::new(0)))
}

extern "C" fn create_fence(_: &u8, fence: Option<&mut *mut u8>) -> u32 {
    create_decoder(fence)
}

extern "C" fn destroy_decoder(_: Box<u8>) -> u32 {
    0
}

extern "C" fn create_bitstream(_: &u8, buffer: Option<&mut *mut Buffer>, bytes: usize) -> u32 {
    let start = Memory::take(bytes as u64).and_then(|memory| map(bytes, Some(memory)));
    start.map_or(2, |start| put(buffer, Box::into_raw(Box::new(Buffer { start, bytes }))))
}

extern "C" fn create_surface(
    decoder: &u8,
    buffer: Option<&mut *mut Buffer>,
    _format: u32,
    width: usize,
    height: usize,
) -> u32 {
    create_bitstream(decoder, buffer, width * height)
}

extern "C" fn destroy_buffer(_: &u8, buffer: Box<Buffer>) -> u32 {
    u32::from(leave(buffer.start).is_none())
}

extern "C" fn locate(_: &u8, address: &mut usize, buffer: &Buffer) -> u32 {
    put(Some(address), buffer.start)
}

/// The engines are done when their call returns, so a fence has only to wait for the stream.
extern "C" fn pass_fence(_: &u8, _fence: usize, stream: usize) -> u32 {
    drain(stream)
}

extern "C" fn decode_on_engine(_: &u8, picture: &Picture, engine: u8) -> u32 {
    // SAFETY: the worker answers for the handles, and each buffer is that long.
    let [from, to] = [picture.bitstream, picture.surface].map(|handle| unsafe {
        let buffer = &*pointer::<Buffer>(size(handle));
        slice::from_raw_parts_mut(pointer::<u8>(buffer.start), buffer.bytes)
    });
    to.iter_mut().zip(from).for_each(|(to, from)| *to = from.wrapping_add(engine));
    0
}

unsafe extern "C" fn decode_batch(decoder: &u8, list: *const &Picture, number: u32) -> u32 {
    // SAFETY: the worker answers for the count.
    let pictures = unsafe { slice::from_raw_parts(list, number as usize % (1 << COUNT_BITS)) };
    pictures.iter().map(|it| decode_on_engine(decoder, it, number.to_be_bytes()[0])).sum()
}

exports! {
    __std_2U4S4U_X08 (table: &mut [*const (); TABLE_SLOTS]) {
        table[VERSION] = version as _;
        table[CREATE_DECODER] = create_decoder as _;
        table[DESTROY_DECODER] = destroy_decoder as _;
        table[CREATE_BITSTREAM] = create_bitstream as _;
        table[DESTROY_BITSTREAM] = destroy_buffer as _;
        table[LOCATE_BITSTREAM] = locate as _;
        table[CREATE_SURFACE] = create_surface as _;
        table[DESTROY_SURFACE] = destroy_buffer as _;
        table[LOCATE_SURFACE] = locate as _;
        table[CREATE_FENCE] = create_fence as _;
        table[SIGNAL_FENCE] = pass_fence as _;
        table[WAIT_FOR_FENCE] = pass_fence as _;
        table[DECODE_ON_ENGINE] = decode_on_engine as _;
        table[DECODE_BATCH] = decode_batch as _;
        0
    }
}
