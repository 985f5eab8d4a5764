//! The functions that the guest's `libnvcuvid.so.1` gives nvJPEG for its hardware decoder.

use remoting_cuda::Status;
use remoting_cuda::calls::*;
use remoting_cuda::jpeg::slot::*;
use remoting_cuda::jpeg::{COUNT_BITS, Picture};
use remoting_cuda::wire::Arg;

use super::tables::{Slots, slots};
use crate::entry::{self, Gate};
use crate::foreign::Ptr;
use crate::{report, session};

/// A function that sends its arguments as they are.
macro_rules! forwarded {
    ($call:ident) => {{
        extern "C" fn forward(a: u64, b: u64, c: u64, d: u64, e: u64) -> u32 {
            let words = &[a, b, c, d, e][..$call.params.len()];
            entry::enter(&$call, Gate::Initialised, false, words, &|caller| caller.forward())
        }
        forward
    }};
}

pub const SLOTS: Slots = slots![
    VERSION => version,
    COUNT_ENGINES => forwarded!(CountJpegEngines),
    GET_LIMITS => forwarded!(GetJpegLimits),
    GET_DECODER_LIMITS => forwarded!(GetDecoderLimits),
    CREATE_DECODER => forwarded!(CreateDecoder),
    DESTROY_DECODER => forwarded!(DestroyDecoder),
    CREATE_BITSTREAM => forwarded!(CreateBitstream),
    DESTROY_BITSTREAM => forwarded!(DestroyBitstream),
    LOCATE_BITSTREAM => forwarded!(LocateBitstream),
    CREATE_SURFACE => forwarded!(CreateDecoderSurface),
    DESTROY_SURFACE => forwarded!(DestroyDecoderSurface),
    LOCATE_SURFACE => forwarded!(LocateDecoderSurface),
    CREATE_FENCE => forwarded!(CreateFence),
    DESTROY_FENCE => forwarded!(DestroyFence),
    SIGNAL_FENCE => forwarded!(SignalFence),
    WAIT_FOR_FENCE => forwarded!(WaitForFence),
    DECODE => decode,
    DECODE_ON_ENGINE => decode_on_engine,
    DECODE_BATCH => decode_batch,
    REFUSE => refuse,
];

/// This comes first, so it is where a host that cannot decode is named.
extern "C" fn version(version: Ptr<u32>, zero: u32) -> u32 {
    entry::enter(&JpegVersion, Gate::Initialised, false, &[], &|caller| {
        if !session::has_later_calls() {
            return Err(report::unsupported("nvJPEG's hardware decoder"));
        }
        let result = caller.send(&JpegVersion, &mut [version.out(), zero.into()]);
        if result == Err(Status::NOT_FOUND) {
            report::refusal(format_args!(
                "nvJPEG's hardware decoder needs NVIDIA's libnvcuvid.so.1 on the host"
            ));
        }
        result
    })
}

extern "C" fn decode(decoder: u64, picture: Ptr<Picture>, ready: u64, done: u64) -> u32 {
    decode_on_engine(decoder, picture, 0, ready, done)
}

extern "C" fn decode_on_engine(
    decoder: u64,
    picture: Ptr<Picture>,
    engine: u32,
    ready: u64,
    done: u64,
) -> u32 {
    send_pictures(decoder, &|| picture.to_vec(1), engine, [ready, done])
}

extern "C" fn decode_batch(
    decoder: u64,
    list: Ptr<Ptr<Picture>>,
    engine_and_count: u32,
    ready: u64,
    done: u64,
) -> u32 {
    let count = engine_and_count % (1 << COUNT_BITS);
    let read = || (0..count as usize).map(|index| list.at(index).read()?.read()).collect();
    send_pictures(decoder, &read, engine_and_count >> COUNT_BITS, [ready, done])
}

fn send_pictures(
    decoder: u64,
    read: &dyn Fn() -> Result<Vec<Picture>, Status>,
    engine: u32,
    [ready, done]: [u64; 2],
) -> u32 {
    entry::enter(&DecodePictures, Gate::Initialised, false, &[], &|caller| {
        let pictures = read()?;
        let (given, count) = (Arg::of(pictures.as_slice()), pictures.len().into());
        let mut args = [decoder.into(), given, count, engine.into(), ready.into(), done.into()];
        caller.send(&DecodePictures, &mut args)
    })
}

extern "C" fn refuse(function: Ptr<u8>) -> u32 {
    entry::guard(|| Err(report::unsupported(&function.text()?.to_string_lossy())))
}
