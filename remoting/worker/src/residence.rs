//! The thread that takes this worker off the card and back, step by step as its broker says.
//!
//! Between steps, in a swappable vGPU, it tells the broker when the worker falls idle, and gets the
//! swap space ready.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use remoting_cuda::Status;
use remoting_transport::host_memory;
use remoting_transport::worker::{FromWorker, Step};

use crate::account::{ACCOUNT, Moving};
use crate::checkpoint::Checkpoint;
use crate::swap::Swap;
use crate::{Error, Worker, nvcuvid, pace, slices, stop};

/// A worker is idle after one such period with no call, if its work has ended.
const LOOK_EVERY: Duration = Duration::from_millis(25);
const POLL_EVERY: Duration = Duration::from_micros(500);

pub enum Event {
    Step(Step),
    /// A lane has come to the door of an idle worker.
    Entered,
}

/// Why a step was not taken. The worker has lost nothing.
#[derive(Debug, thiserror::Error)]
pub enum Hindrance {
    #[error("its calls or its work have not ended")]
    Busy,
    #[error("the host cannot give {} MiB of memory", .0 >> 20)]
    HostMemory(u64),
    #[error("a stream is being captured")]
    Capturing,
    #[error("a process has a hardware decoder of nvJPEG's")]
    Decoding,
    #[error("a process that shares memory has no context")]
    NoContext,
    #[error("NVIDIA's driver cannot {0}: {1}")]
    Driver(&'static str, Status),
}

struct Mover {
    worker: &'static Worker,
    events: Receiver<Event>,
    /// What ended a pause.
    next: Option<Event>,
    /// While it is busy: when the door was last looked at, and its entries then.
    busy: Option<(Instant, u64)>,
    /// With what had been swapped before.
    parked: Option<(Checkpoint, u64)>,
}

pub fn run(worker: &'static Worker, events: Receiver<Event>) {
    pace::exempt_from_captures(worker.driver);
    let mut mover = Mover { worker, events, next: None, busy: None, parked: None };
    loop {
        let pause = worker.swap.get().and_then(|swap| mover.tend(swap));
        match mover
            .next
            .take()
            .map_or_else(|| mover.events.recv_timeout(pause.unwrap_or(Duration::MAX)), Ok)
        {
            Ok(Event::Step(step)) => mover.take(step),
            Ok(Event::Entered) => mover.become_busy(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

impl Mover {
    /// Returns when to come back, if ever.
    fn tend(&mut self, swap: &'static Swap) -> Option<Duration> {
        let Worker { door, pace, link, .. } = self.worker;
        if let Some((_, entries)) = self.busy.filter(|(then, _)| then.elapsed() >= LOOK_EVERY) {
            let is_idle = door.entries() == entries && pace.is_drained() && door.watch(entries);
            self.busy = (!is_idle).then(|| (Instant::now(), door.entries()));
            if is_idle {
                if !door.is_closed() {
                    swap.pools.trim_surplus(swap);
                }
                link.send(&FromWorker::Busy(false));
            }
        }
        let chore = if door.is_closed() { None } else { swap.prepare(self.busy.is_none()) };
        chore.into_iter().chain(self.busy.map(|_| LOOK_EVERY)).min()
    }

    fn become_busy(&mut self) {
        if self.worker.swap.get().is_some() {
            self.busy = Some((Instant::now(), self.worker.door.entries()));
            self.worker.link.send(&FromWorker::Busy(true));
        }
    }

    fn take(&mut self, step: Step) {
        let Worker { door, link, swap, .. } = self.worker;
        let with_swap = |act: fn(&'static Swap) -> _| swap.get().map_or(Ok(()), act);
        let outcome = match step {
            Step::Close => return door.close(),
            Step::Resume | Step::Refuse => {
                if step == Step::Resume {
                    door.open()
                } else {
                    door.refuse()
                }
                return self.become_busy();
            }
            Step::Pause => self.pause(),
            // The driver answers no call for a parked process.
            Step::SaveShared | Step::SwapOut | Step::Park if self.parked.is_some() => Ok(()),
            Step::SaveShared => with_swap(Swap::save_shared),
            Step::SwapOut => with_swap(Swap::swap_out),
            Step::Park => self.park(),
            Step::Unpark => {
                self.unpark();
                Ok(())
            }
            Step::SwapIn => with_swap(Swap::swap_in),
        };
        link.send(&FromWorker::Done(outcome.map_err(|it| it.to_string())));
    }

    fn pause(&mut self) -> Result<(), Hindrance> {
        let Worker { door, pace, .. } = self.worker;
        door.close();
        while !(door.is_empty() && pace.is_drained()) {
            match self.events.recv_timeout(POLL_EVERY) {
                Ok(Event::Entered) => self.become_busy(),
                Ok(step) => {
                    self.next = Some(step);
                    return Err(Hindrance::Busy);
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn park(&mut self) -> Result<(), Hindrance> {
        let (on_card, swapped) = ACCOUNT.held();
        if self.worker.pace.is_capturing() {
            return Err(Hindrance::Capturing);
        } else if nvcuvid::decoders() != 0 {
            // The driver would take the checkpoint, and the decoder would hang after the restore.
            return Err(Hindrance::Decoding);
        } else if !host_memory::can_give(on_card) {
            return Err(Hindrance::HostMemory(on_card));
        }
        ACCOUNT.set_moving(Moving::Out);
        match Checkpoint::take() {
            Ok(checkpoint) => {
                // The driver closes its files, and so frees memory that the gate never hears of.
                slices::forget_all();
                ACCOUNT.has_left();
                self.parked = Some((checkpoint, swapped));
                Ok(())
            }
            Err(hindrance) => {
                ACCOUNT.has_arrived(swapped);
                Err(hindrance)
            }
        }
    }

    /// The broker holds room for all of it, since a restore that fails cannot be tried again.
    fn unpark(&mut self) {
        let Some((checkpoint, swapped)) = self.parked.take() else { return };
        ACCOUNT.set_moving(Moving::In);
        if let Err(status) = checkpoint.restore() {
            stop(&Error::Driver { step: "restore a parked process", status });
        }
        ACCOUNT.has_arrived(swapped);
    }
}
