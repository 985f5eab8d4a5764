//! Long copies by the processor. One core moves a fraction of what the card's link can take.

use std::sync::LazyLock;
use std::thread;

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use remoting_transport::address::WINDOW;

use crate::Done;
use crate::foreign::Ptr;

/// Waking a thread for less would cost more than it saves.
const SHORTEST_PART: usize = 256 << 10;
const MOST_HELPERS: usize = 3;

/// One core is the caller's, and one is left to the worker.
static HELPERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let cores = thread::available_parallelism().ok()?.get();
    let count = Some(cores.saturating_sub(2).min(MOST_HELPERS)).filter(|&it| it > 0)?;
    ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "vgpu-copy".into()).build().ok()
});

pub fn copy(target: Ptr<u8>, source: Ptr<u8>, bytes: usize) -> Done {
    let is_worth_it = bytes >= 2 * SHORTEST_PART && !target.overlaps(source, bytes);
    let Some(helpers) = is_worth_it.then(|| HELPERS.as_ref()).flatten() else {
        return target.copy_from(source, bytes);
    };
    let (target, source) = (target.required()?, source.required()?);
    let part = bytes.div_ceil(helpers.current_num_threads() + 1).max(SHORTEST_PART);
    let copy = if WINDOW.contains(&target.address) { Ptr::stream_from } else { Ptr::copy_from };
    let copy_part = move |at: usize| copy(target.at(at), source.at(at), part.min(bytes - at));
    helpers.in_place_scope(|scope| {
        for at in (part..bytes).step_by(part) {
            // Only a null pointer is an error, and these are not.
            scope.spawn(move |_| _ = copy_part(at));
        }
        copy_part(0)
    })
}
