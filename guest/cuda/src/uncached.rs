//! Filling a buffer that only the card will read.
//!
//! An ordinary store first fetches its cache line, which the card's last read has left in another
//! cache or in none. These stores go straight to memory, and so several cores make them faster.
#![allow(unsafe_code)]

use std::arch::x86_64::{
    __m128i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};
use std::ptr;

const LINE: usize = 64;
/// The processor's own prefetching stops at the end of each page.
const AHEAD: usize = 4096;

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub unsafe fn copy(source: *const u8, target: *mut u8, bytes: usize) {
    let head = target.align_offset(LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: every access lies within `bytes` of its start, and each of these stores is aligned.
    // A prefetch is no access. The fence comes before anything else can read the target.
    unsafe {
        ptr::copy_nonoverlapping(source, target, head);
        for line in (head..tail).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T1>(source.wrapping_add(line + AHEAD).cast());
            for at in (line..line + LINE).step_by(size_of::<__m128i>()) {
                _mm_stream_si128(target.add(at).cast(), _mm_loadu_si128(source.add(at).cast()));
            }
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(source.add(tail), target.add(tail), bytes - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_bytes_arrive_at_any_alignment() {
        let source: Vec<_> = (1..=u8::MAX).collect();
        for (offset, bytes) in (0..LINE).flat_map(|at| (0..250).map(move |bytes| (at, bytes))) {
            let (mut target, mut wanted) = ([0; 400], [0; 400]);
            wanted[offset..][..bytes].copy_from_slice(&source[3..][..bytes]);
            // SAFETY: the line above has checked both ranges.
            unsafe { copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), bytes) };
            assert_eq!(target, wanted);
        }
    }
}
