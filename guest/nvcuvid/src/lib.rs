//! `libnvcuvid.so.1` for a guest with a remoted vGPU.
//!
//! nvJPEG reaches its hardware decoder through this library, which hands it functions of the
//! guest's `libcuda.so.1`. The library's own purpose, decoding video, is refused by name.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::c_void;

use libloading::Library;
use remoting_cuda::Status;
use remoting_cuda::jpeg::{GUEST_TABLE, TABLE_SLOTS, slot};

/// Each slot that is called from here takes a pointer, and at most a zero after it.
type Function = unsafe extern "C" fn(*const c_void, u32) -> u32;
type Functions = [Function; slot::REFUSE + 1];

fn functions() -> Result<&'static Functions, Status> {
    type GetTable = unsafe extern "C" fn(&mut Option<&'static Functions>, &[u8; 16]) -> u32;
    let mut table = None;
    // SAFETY: that is the function's signature. Only our `libcuda.so.1` knows the id, and it is
    // never unloaded.
    let code = unsafe {
        let cuda = Library::new("libcuda.so.1").map_err(|_| Status::NO_DEVICE)?;
        let get = cuda.get::<GetTable>(b"cuGetExportTable").map_err(|_| Status::NO_DEVICE)?;
        get(&mut table, &GUEST_TABLE.to_be_bytes())
    };
    Status::check(code).and(table.ok_or(Status::NOT_SUPPORTED))
}

/// nvJPEG does without its hardware decoder if this fails.
#[unsafe(no_mangle)]
extern "C" fn __std_2U4S4U_X08(table: Option<&mut [Option<Function>; TABLE_SLOTS]>) -> u32 {
    let fill = || {
        let (table, functions) = (table.ok_or(Status::INVALID_VALUE)?, functions()?);
        let mut version = 0_u32;
        // SAFETY: the slot writes one such number.
        Status::check(unsafe { functions[slot::VERSION]((&raw mut version).cast(), 0) })?;
        *table = std::array::from_fn(|slot| Some(functions[slot]));
        Ok(())
    };
    Status::code(fill())
}

/// They read no argument, so one signature serves for all.
macro_rules! refused {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            let name = concat!(stringify!($name), "\0").as_ptr();
            // SAFETY: the slot reads a string.
            let refuse = |it: &Functions| unsafe { it[slot::REFUSE](name.cast(), 0) };
            functions().map_or_else(|status| status.0, refuse)
        }
    )*};
}

refused! {
    cuvidConvertYUVToRGB cuvidConvertYUVToRGBArray cuvidCreateDecoder cuvidCreateVideoParser
    cuvidCreateVideoSource cuvidCreateVideoSourceW cuvidCtxLock cuvidCtxLockCreate
    cuvidCtxLockDestroy cuvidCtxUnlock cuvidDecodePicture cuvidDestroyDecoder
    cuvidDestroyVideoParser cuvidDestroyVideoSource cuvidGetDecodeStatus cuvidGetDecoderCaps
    cuvidGetSourceAudioFormat cuvidGetSourceVideoFormat cuvidGetVideoSourceState cuvidMapVideoFrame
    cuvidMapVideoFrame64 cuvidParseVideoData cuvidReconfigureDecoder cuvidSetVideoSourceState
    cuvidUnmapVideoFrame cuvidUnmapVideoFrame64
}
