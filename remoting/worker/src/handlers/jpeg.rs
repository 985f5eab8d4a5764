//! nvJPEG's hardware decoder. A row has the arguments of one slot of `libnvcuvid`'s table.
#![allow(unsafe_code)]

use remoting_cuda::Status;
use remoting_cuda::calls::*;
use remoting_cuda::jpeg::slot::*;
use remoting_cuda::jpeg::{COUNT_BITS, LATEST_VERSION, MOST_ENGINES, Picture};
use remoting_cuda::param::{Param, Slot};

use super::measured::keep_or_undo;
use super::{Done, Table};
use crate::driver::Word;
use crate::nvcuvid;
use crate::scope::Scope;

/// Each takes channels of the card, which no quota counts. nvJPEG makes up to two for each state.
const MOST_DECODERS: usize = 128;

pub static TABLE: Table = &[
    (&JpegVersion, version),
    (&CountJpegEngines, |scope| forward(scope, COUNT_ENGINES)),
    (&GetJpegLimits, |scope| forward(scope, GET_LIMITS)),
    (&GetDecoderLimits, |scope| forward(scope, GET_DECODER_LIMITS)),
    (&CreateDecoder, create_decoder),
    (&DestroyDecoder, |scope| forward(scope, DESTROY_DECODER)),
    (&CreateBitstream, |scope| create_buffer(scope, CREATE_BITSTREAM, DESTROY_BITSTREAM)),
    (&DestroyBitstream, |scope| forward(scope, DESTROY_BITSTREAM)),
    (&LocateBitstream, |scope| forward(scope, LOCATE_BITSTREAM)),
    (&CreateDecoderSurface, |scope| create_buffer(scope, CREATE_SURFACE, DESTROY_SURFACE)),
    (&DestroyDecoderSurface, |scope| forward(scope, DESTROY_SURFACE)),
    (&LocateDecoderSurface, |scope| forward(scope, LOCATE_SURFACE)),
    (&CreateFence, |scope| forward(scope, CREATE_FENCE)),
    (&DestroyFence, |scope| forward(scope, DESTROY_FENCE)),
    (&SignalFence, |scope| forward(scope, SIGNAL_FENCE)),
    (&WaitForFence, |scope| forward(scope, WAIT_FOR_FENCE)),
    (&DecodePictures, decode),
];

fn forward(scope: &Scope, slot: usize) -> Done {
    let word = |index| scope.word(Slot(index));
    // Not every slot looks at a pointer before it writes there.
    let mut params = scope.call.params.iter().enumerate();
    if params.any(|(index, param)| matches!(param, Param::Pointer { .. }) && word(index) == 0) {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: the table above pairs each slot with its row, against which the words were checked.
    unsafe { nvcuvid::call(slot, std::array::from_fn(word)) }
}

fn version(scope: &mut Scope) -> Done {
    forward(scope, VERSION)?;
    let version: u32 = scope.request.read(JpegVersion::version)?;
    scope.request.write(JpegVersion::version, version.min(LATEST_VERSION))
}

fn create_decoder(scope: &mut Scope) -> Done {
    // It ends with the context that it is made for, which need not be the current one.
    scope.context = scope.id(CreateDecoder::context);
    if scope.context == 0 {
        return Err(Status::INVALID_CONTEXT);
    } else if nvcuvid::decoders() >= MOST_DECODERS {
        return Err(Status::NOT_SUPPORTED);
    }
    forward(scope, CREATE_DECODER)?;
    let decoder = scope.request.read(CreateDecoder::decoder)?;
    // SAFETY: the library has just made it.
    keep_or_undo(scope, || unsafe { nvcuvid::call(DESTROY_DECODER, [decoder, 0, 0, 0, 0]) })
}

/// A bitstream or a surface. Their rows start alike.
fn create_buffer(scope: &Scope, create: usize, destroy: usize) -> Done {
    use CreateBitstream::{bitstream, decoder};
    forward(scope, create)?;
    let words = [scope.word(decoder), scope.request.read(bitstream)?, 0, 0, 0];
    // SAFETY: that is a decoder, and what the library has just made for it.
    keep_or_undo(scope, || unsafe { nvcuvid::call(destroy, words) })
}

fn decode(scope: &mut Scope) -> Done {
    use DecodePictures::{decoder, done, engine, pictures, ready};
    let each = scope.request.bytes(pictures).chunks_exact(size_of::<Picture>());
    let addresses: Vec<u64> = each.map(Word::passed).collect();
    if addresses.is_empty() || scope.number(engine) >= MOST_ENGINES {
        return Err(Status::INVALID_VALUE);
    }
    let (slot, list, number) = match (addresses.as_slice(), scope.word(engine)) {
        // An older library has no slot that names an engine, and is only ever asked for the first.
        (&[picture], on @ 1..) => (DECODE_ON_ENGINE, picture, on),
        // A request is too short for a count that would reach the engine's bits.
        (batch, on) => (DECODE_BATCH, batch.passed(), on << COUNT_BITS | batch.len() as u64),
    };
    let words = [scope.word(decoder), list, number, scope.word(ready), scope.word(done)];
    // SAFETY: the handles and the pictures were admitted, and the library keeps no pointer to these.
    unsafe { nvcuvid::call(slot, words) }
}
