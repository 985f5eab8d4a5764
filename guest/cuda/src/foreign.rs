//! The program's memory and functions, and the boundary of what this crate can vouch for.
//!
//! A [`Ptr`] comes from an argument of the driver API, or lies in pinned memory that this library
//! allocated. As with NVIDIA's library, the program answers for its being null or valid.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::marker::PhantomData;
use std::{ptr, slice};

use remoting_cuda::Status;
use remoting_cuda::calls::Call;
use remoting_cuda::image::Source;
use remoting_cuda::param::{Flow, MOST, Param, Slot};
use remoting_cuda::structs::Location;
use remoting_cuda::wire::{Arg, LONGEST_MESSAGE};
use remoting_transport::address::{low, size};

use crate::Done;

/// An argument, from the register that holds it.
pub trait FromWord {
    /// # Safety
    /// A pointer or a function must be one that the program gave as such.
    unsafe fn from_word(word: u64) -> Self;
}

macro_rules! from_word {
    ($($type:ty => $convert:expr),*) => {$(
        impl FromWord for $type {
            unsafe fn from_word(word: u64) -> Self {
                $convert(word)
            }
        }
    )*};
}

from_word!(u64 => u64::from, usize => size, u32 => low, Function => Function, Location => location);

fn location(word: u64) -> Location {
    zerocopy::transmute!(word)
}

impl<T> FromWord for Ptr<T> {
    unsafe fn from_word(address: u64) -> Self {
        Self { address, target: PhantomData }
    }
}

#[repr(transparent)]
pub struct Ptr<T> {
    pub address: u64,
    target: PhantomData<fn(T) -> T>,
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T: Copy> Ptr<T> {
    pub const NULL: Self = Self { address: 0, target: PhantomData };

    /// # Safety
    /// The program must have given the address, or this library must have allocated it.
    pub unsafe fn new(address: u64) -> Self {
        Self { address, target: PhantomData }
    }

    pub fn is_null(self) -> bool {
        self.address == 0
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr { address: self.address, target: PhantomData }
    }

    /// A later element of the array. Null stays null.
    pub fn at(self, index: usize) -> Self {
        let offset = if self.is_null() { 0 } else { index.wrapping_mul(size_of::<T>()) };
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }

    pub fn required(self) -> Result<Self, Status> {
        if self.is_null() { Err(Status::INVALID_VALUE) } else { Ok(self) }
    }

    fn raw(self) -> Result<*mut T, Status> {
        Ok(ptr::with_exposed_provenance_mut(size(self.required()?.address)))
    }

    pub fn read(self) -> Result<T, Status> {
        // SAFETY: see the module's documentation.
        Ok(unsafe { self.raw()?.read_unaligned() })
    }

    pub fn write(self, value: T) -> Done {
        // SAFETY: see the module's documentation.
        unsafe { self.raw()?.write_unaligned(value) };
        Ok(())
    }

    /// For an output that the program need not ask for.
    pub fn offer(self, value: T) {
        self.write(value).ok();
    }

    pub fn to_vec(self, count: usize) -> Result<Vec<T>, Status> {
        (0..count).map(|index| self.at(index).read()).collect()
    }

    /// The bytes of `count` elements, for as long as the present call lasts.
    pub fn bytes<'a>(self, count: usize) -> Result<&'a [u8], Status> {
        let bytes = count.checked_mul(size_of::<T>()).ok_or(Status::INVALID_VALUE)?;
        if bytes == 0 {
            return Ok(&[]);
        }
        // SAFETY: see the module's documentation.
        Ok(unsafe { slice::from_raw_parts(self.raw()?.cast(), bytes) })
    }

    /// # Safety
    /// Nothing else may use the bytes meanwhile.
    unsafe fn bytes_mut<'a>(self, count: usize) -> Result<&'a mut [u8], Status> {
        let bytes = count.checked_mul(size_of::<T>()).ok_or(Status::INVALID_VALUE)?;
        if bytes == 0 {
            return Ok(&mut []);
        }
        // SAFETY: see the module's documentation.
        Ok(unsafe { slice::from_raw_parts_mut(self.raw()?.cast(), bytes) })
    }

    /// `count` elements for the worker to read, or null.
    pub fn given<'a>(self, count: usize) -> Arg<'a> {
        self.required().and_then(|it| it.bytes(count)).map_or(Arg::Null, Arg::In)
    }

    /// One element for the worker to write, or null.
    pub fn out<'a>(self) -> Arg<'a> {
        self.out_array(1)
    }

    pub fn out_array<'a>(self, count: usize) -> Arg<'a> {
        // SAFETY: the program leaves an output alone during the call, which writes it only once.
        unsafe { self.bytes_mut(count) }.map_or(Arg::Null, Arg::Out)
    }
}

impl Ptr<u8> {
    pub fn text<'a>(self) -> Result<&'a CStr, Status> {
        // SAFETY: see the module's documentation.
        Ok(unsafe { CStr::from_ptr(self.raw()?.cast()) })
    }

    pub fn fill(self, bytes: &[u8]) -> Done {
        // SAFETY: the reference ends here.
        unsafe { self.bytes_mut(bytes.len()) }.map(|target| target.copy_from_slice(bytes))
    }

    pub fn copy_from(self, source: Self, bytes: usize) -> Done {
        // SAFETY: see the module's documentation.
        unsafe { ptr::copy(source.raw()?, self.raw()?, bytes) };
        Ok(())
    }

    /// The same, for bytes that the processor will not read again.
    pub fn stream_from(self, source: Self, bytes: usize) -> Done {
        if self.overlaps(source, bytes) {
            return self.copy_from(source, bytes);
        }
        // SAFETY: see the module's documentation. The two ranges are apart.
        unsafe { crate::uncached::copy(source.raw()?, self.raw()?, bytes) };
        Ok(())
    }

    pub fn overlaps(self, other: Self, bytes: usize) -> bool {
        self.address.abs_diff(other.address) < bytes as u64
    }
}

impl Source for Ptr<u8> {
    fn byte(&self, at: u64) -> Option<u8> {
        self.at(size(at)).read().ok()
    }
}

/// A function of the program's that takes at most three arguments, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Function(u64);

impl Function {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn call(self, [a, b, c]: [u64; 3]) -> u64 {
        type Code = unsafe extern "C" fn(u64, u64, u64) -> u64;
        let address = ptr::with_exposed_provenance::<()>(size(self.0));
        // SAFETY: the program gave this address as a function, which ignores any further registers.
        unsafe {
            std::mem::transmute::<*const (), Option<Code>>(address).map_or(0, |it| it(a, b, c))
        }
    }
}

/// Writes to one of C's standard streams, so that it keeps its place among the program's output.
pub fn print(is_error: bool, text: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        static stderr: *mut libc::FILE;
    }
    // SAFETY: the C library keeps both streams valid.
    unsafe {
        let stream = if is_error { stderr } else { stdout };
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        libc::fflush(stream);
    }
}

/// The calling thread, as C knows it.
pub fn thread_id() -> u64 {
    // SAFETY: it cannot fail.
    unsafe { libc::pthread_self() }
}

/// The calling thread, as Linux knows it.
pub fn kernel_thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid().cast_unsigned()
}

/// Follows a call's pointers as its row describes them.
///
/// # Safety
/// `words` must be the arguments with which the program made this call.
#[inline]
pub unsafe fn borrow<'a>(call: &Call, words: &[u64], args: &mut [Arg<'a>; MOST]) -> Done {
    let word = |slot: Slot| call.params[slot.0].narrow(words[slot.0]);
    // SAFETY: the caller's.
    let pointer_at = |given| unsafe { Ptr::<u8>::new(given) };
    let pointee = |slot: Slot| pointer_at(words[slot.0]).cast::<u64>().read().unwrap_or(0);
    for ((param, &given), arg) in call.params.iter().zip(words).zip(args) {
        let pointer = pointer_at(given);
        *arg = match *param {
            Param::Text | Param::Pointer { .. } if pointer.is_null() => Arg::Null,
            Param::Text => Arg::In(pointer.text()?.to_bytes_with_nul()),
            Param::Pointer { flow, layout, count } => {
                let bytes = count.resolve(word, pointee).checked_mul(layout.bytes);
                let bytes =
                    size(bytes.filter(|&it| it < LONGEST_MESSAGE).ok_or(Status::INVALID_VALUE)?);
                match flow {
                    Flow::In => Arg::In(pointer.bytes(bytes)?),
                    _ => pointer.out_array(bytes),
                }
            }
            _ => Arg::Word(given),
        };
    }
    Ok(())
}
