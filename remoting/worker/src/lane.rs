//! One thread for each of the guest's, so that what the driver keeps for a thread (its context, its
//! capture mode, its own stream) is as it would be natively, and one thread's wait holds up no other.
//!
//! The guest does not wait for most launches, so lanes alone would lose the order between threads.
//! Say that thread A launches a kernel and unlocks a mutex, and thread B locks it and copies the
//! result. A's launch may still lie in its lane when B's copy arrives. So every request draws a
//! ticket from one counter in the guest, and requests start in the order of their tickets: the
//! launch has 7, and the copy, with 8, waits until the launch has been made.
//!
//! A request that the guest waits for lets the next ticket start at once. Its thread is blocked,
//! so nothing that must follow it can have been sent yet.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use remoting_cuda::calls::EndThread;
use remoting_cuda::wire::{Header, Reply};
use remoting_cuda::{Request, Status};
use remoting_transport::Backoff;
use remoting_transport::lane::{Half, Waiting};
use remoting_transport::ring::{Corrupt, Reader, Writer};
use zerocopy::IntoBytes;

use crate::scope::{self, Current, Outcome};
use crate::{Error, Worker, printed, stop, system, waiting};

const MOST_LANES: usize = 1024;
/// How long a lane is polled after its last request. Waking it takes three hops of the control channel.
const POLL_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Lanes {
    bells: Mutex<HashMap<u64, mpsc::SyncSender<()>>>,
    next: NextTicket,
}

/// The ticket whose request may start, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct NextTicket(AtomicU64);

impl Lanes {
    /// Whether every request before this ticket has started.
    pub fn has_started(&self, ticket: u64) -> bool {
        self.next.0.load(Ordering::Acquire) >= ticket
    }

    pub fn wake(&self, worker: &'static Worker, extent: u64) -> Result<(), Error> {
        let mut bells = self.bells.lock();
        if let Some(bell) = bells.get(&extent) {
            bell.try_send(()).ok();
            return Ok(());
        }
        if bells.len() == MOST_LANES {
            return Err(Error::Guest("it has too many lanes"));
        }
        let (requests, replies) =
            worker.window.lane(extent).ok_or(Error::Guest("a lane is not in its own extent"))?;
        let (bell, rung) = mpsc::sync_channel(1);
        bells.insert(extent, bell);
        let lane = Lane {
            worker,
            requests: Reader::new(requests),
            replies: Writer::new(replies),
            end: End { backoff: Backoff::ATTENTIVE, rung },
        };
        lane.start()
    }
}

struct Lane {
    worker: &'static Worker,
    requests: Reader<Half>,
    replies: Writer<Half>,
    end: End,
}

impl Lane {
    fn start(mut self) -> Result<(), Error> {
        let serve = move || {
            waiting::nap_precisely();
            let Err(error) = self.serve_thread().and_then(|()| self.start()) else { return };
            stop(&error)
        };
        thread::Builder::new()
            .name("lane".into())
            .stack_size(8 << 20)
            .spawn(serve)
            .map(drop)
            .map_err(system("start a thread"))
    }

    /// Returns when the guest's thread has ended.
    fn serve_thread(&mut self) -> Result<(), Error> {
        let next = &self.worker.lanes.next.0;
        let (mut request, mut current) = (Request::default(), Current::default());
        loop {
            let (mut header, mut ticket) = (Header::default(), 0_u64);
            self.requests.read_all(header.as_mut_bytes(), &mut self.end)?;
            let body = request.body(header.body_bytes);
            let body = body.map_err(|_| Error::Guest("a request is too long"))?;
            self.requests.read_all(body, &mut self.end)?;
            self.requests.read_all(ticket.as_mut_bytes(), &mut self.end)?;

            let mut backoff = Backoff::THRIFTY;
            let is_ordered = header.flags & Header::UNORDERED == 0;
            while is_ordered && next.load(Ordering::Acquire) != ticket {
                backoff.pause();
            }
            let pass_on = || {
                if is_ordered {
                    next.store(ticket.wrapping_add(1), Ordering::Release);
                }
            };
            waiting::begin();
            if header.flags & Header::POSTED != 0 {
                let outcome = scope::serve(self.worker, &mut current, &header, &mut request);
                if let Err(status) = outcome.result {
                    self.worker.faults.stick(header.context, status);
                }
                pass_on();
            } else {
                pass_on();
                let outcome = scope::serve(self.worker, &mut current, &header, &mut request);
                self.reply(&header, &request, &outcome)?;
            }
            if header.op == EndThread.op {
                return Ok(());
            }
        }
    }

    fn reply(
        &mut self,
        header: &Header,
        request: &Request,
        outcome: &Outcome,
    ) -> Result<(), Error> {
        let outputs =
            outcome.ran.into_iter().flat_map(|call| request.outputs(call, outcome.result.is_ok()));
        let mut reply = Reply {
            status: Status::code(outcome.result),
            flags: 0,
            body_bytes: outputs.clone().map(|bytes| bytes.len() as u64).sum(),
        };
        if printed::is_waiting() {
            reply.flags |= Reply::PRINTED;
        }
        if outcome.result.is_err_and(Status::is_sticky)
            || self.worker.faults.check(header.context).is_err()
        {
            reply.flags |= Reply::FAULTED;
        }
        self.replies.write_all(reply.as_bytes(), &mut self.end)?;
        for bytes in outputs {
            self.replies.write_all(bytes, &mut self.end)?;
        }
        self.replies.publish();
        Ok(())
    }
}

struct End {
    backoff: Backoff,
    rung: mpsc::Receiver<()>,
}

impl From<Corrupt> for Error {
    fn from(_: Corrupt) -> Self {
        Self::Guest("a ring is corrupt")
    }
}

impl Waiting for End {
    type Error = Error;

    fn progressed(&mut self) {
        self.backoff = Backoff::ATTENTIVE;
    }

    fn published(&mut self, _: &Writer<Half>) -> Result<(), Error> {
        Ok(())
    }

    fn wait_for_room(&mut self) -> Result<(), Error> {
        self.backoff.pause();
        Ok(())
    }

    fn wait_for_bytes(&mut self, requests: &Reader<Half>) -> Result<(), Error> {
        self.backoff.pause();
        if self.backoff.has_lasted(POLL_FOR) && requests.may_sleep() {
            self.rung.recv().ok();
        }
        Ok(())
    }
}
