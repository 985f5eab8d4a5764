//! The program's contexts, in one of which memory is copied. Another would take half a gibibyte.
#![allow(unsafe_code)]

use foldhash::HashSet;
use parking_lot::Mutex;
use remoting_cuda::Status;
use remoting_cuda::constants::{host_flag, stream_flag};

use crate::driver::{Driver, Raw};

type Done = Result<(), Status>;

/// The lock keeps a context from ending while it is used.
#[derive(Default)]
pub struct Contexts(Mutex<Vec<Context>>);

pub struct Context {
    driver: Driver,
    raw: Raw,
    stream: Raw,
    /// The swap spaces that were pinned in it, and are so only for as long as it lives.
    pinned: HashSet<u64>,
}

impl Contexts {
    /// Its stream is made now, since that can take memory, which a swap must not wait for.
    pub fn add(&self, driver: Driver, raw: Raw) {
        let mut all = self.0.lock();
        if all.iter().all(|it| it.raw != raw) {
            let (stream, pinned) = (Raw::PER_THREAD_STREAM, HashSet::default());
            let mut context = Context { driver, raw, stream, pinned };
            context.enter(Context::make_stream).ok();
            all.push(context);
        }
    }

    /// Runs the call that ends a context.
    pub fn end(&self, raw: Raw, call: impl FnOnce() -> Done) -> Done {
        let mut all = self.0.lock();
        call().inspect(|()| all.retain(|it| it.raw != raw))
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// Always the oldest. `None` if there is none.
    pub(super) fn with_any(&self, act: impl FnOnce(&mut Context) -> Done) -> Option<Done> {
        Some(self.0.lock().first_mut()?.enter(act))
    }

    pub(super) fn unpin(&self, start: u64) {
        for context in self.0.lock().iter_mut() {
            if context.pinned.remove(&start) {
                // SAFETY: the driver only looks the address up.
                context
                    .enter(|it| unsafe { drive_unchecked!(it.driver, cuMemHostUnregister(start)) })
                    .ok();
            }
        }
    }
}

impl Context {
    fn enter(&mut self, act: impl FnOnce(&mut Self) -> Done) -> Done {
        drive!(self.driver, cuCtxPushCurrent_v2(self.raw))?;
        let outcome = act(self);
        drive!(self.driver, cuCtxPopCurrent_v2(&mut Raw::default())).and(outcome)
    }

    fn make_stream(&mut self) -> Done {
        let mut stream = Raw::NULL;
        drive!(self.driver, cuStreamCreate(&mut stream, stream_flag::NON_BLOCKING))?;
        self.stream = stream;
        Ok(())
    }

    /// Memory that the driver refuses to pin is only copied more slowly.
    ///
    /// # Safety
    /// The range must stay mapped until [`Contexts::unpin`].
    pub(super) unsafe fn pin(&mut self, start: u64, bytes: u64) {
        // SAFETY: the caller's.
        let pin = || unsafe {
            drive_unchecked!(
                self.driver,
                cuMemHostRegister_v2(start, bytes, host_flag::ALLOC_PORTABLE)
            )
        };
        if !self.pinned.contains(&start) && pin().is_ok() {
            self.pinned.insert(start);
        }
    }

    /// Runs `meanwhile` once the copy has begun, so that the link does not stand idle for it.
    ///
    /// # Safety
    /// Each range must be mapped memory of the card's, or swap space, until this returns.
    pub(super) unsafe fn copy(
        &self,
        target: u64,
        source: u64,
        bytes: u64,
        meanwhile: impl FnOnce(),
    ) -> Done {
        // SAFETY: the caller's.
        unsafe {
            drive_unchecked!(self.driver, cuMemcpyAsync(target, source, bytes, self.stream))
        }?;
        meanwhile();
        drive!(self.driver, cuStreamSynchronize(self.stream))
    }
}
