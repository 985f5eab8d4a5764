//! The work that has been submitted and may not have finished.
//!
//! An event after every launch would slow small kernels, so one event marks the end of a batch.
//! Only the latest batch is unmarked. It is marked before anything that would make that unsafe
//! later: a capture, or the end of its stream or context.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use remoting_cuda::Status;
use remoting_cuda::constants::{capture_mode, event_flag};

use remoting_transport::turn::Permit;

use super::watcher::LONGEST_NAP;
use crate::driver::{Driver, Raw};
use crate::handles::Id;

/// How much work to keep queued: enough that the GPU never waits, and little enough to yield soon.
const HORIZON: Duration = Duration::from_millis(3);
/// The same, where work also waits for the slices of others.
const SHARED_HORIZON: Duration = Duration::from_millis(25);
/// The limit on submissions in flight stays in this range.
const LIMITS: std::ops::RangeInclusive<u32> = 2..=256;
const BATCHES_IN_LIMIT: u32 = 3;
/// The most by which one batch can raise the limit.
const GROWTH: u32 = 4;
/// A kernel may be waiting for a later one, so a full queue lets one more through this often.
const SHORTEST_STALL: Duration = Duration::from_millis(50);
/// The marks of work that is not watched are looked at when there are this many.
const MANY_MARKS: usize = 64;

/// A stream, named so that no two are alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Queue {
    stream: Raw,
    /// Only default streams depend on these.
    context: Id,
    thread: Option<ThreadId>,
}

impl Queue {
    #[inline]
    pub fn new(context: Id, stream: Raw, per_thread: bool) -> Self {
        let stream = match stream {
            Raw::NULL if per_thread => Raw::PER_THREAD_STREAM,
            Raw::NULL => Raw::LEGACY_STREAM,
            stream => stream,
        };
        Self {
            stream,
            context: if matches!(stream, Raw::LEGACY_STREAM | Raw::PER_THREAD_STREAM) {
                context
            } else {
                0
            },
            thread: (stream == Raw::PER_THREAD_STREAM).then(|| thread::current().id()),
        }
    }
}

struct Batch {
    queue: Queue,
    /// As the driver knows it.
    context: Raw,
    count: u32,
    begun: Instant,
}

struct Mark {
    batch: Batch,
    event: Raw,
    /// How many submissions were in flight when it was made, and when that was.
    depth: u32,
    made: Instant,
}

pub struct Flight {
    driver: Driver,
    unmarked: Option<Batch>,
    marks: VecDeque<Mark>,
    /// Events to use again, with their contexts.
    spares: Vec<(Raw, Raw)>,
    captures: Vec<Queue>,
    /// The stream that the driver last found in a capture, until any capture ends.
    captured: Option<Queue>,
    depth: u32,
    limit: u32,
    horizon: Duration,
    /// When a full queue is to let one more through, and how long it waits each time.
    overdue: Instant,
    stall: Duration,
}

/// Otherwise this thread's questions would spoil a capture on another.
pub fn exempt_from_captures(driver: Driver) {
    drive!(driver, cuThreadExchangeStreamCaptureMode(&mut { capture_mode::RELAXED })).ok();
}

impl Flight {
    pub fn new(driver: Driver) -> Self {
        Self {
            driver,
            unmarked: None,
            marks: VecDeque::new(),
            spares: Vec::new(),
            captures: Vec::new(),
            captured: None,
            depth: 0,
            limit: *LIMITS.start(),
            horizon: HORIZON,
            overdue: Instant::now(),
            stall: SHORTEST_STALL,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unmarked.is_none() && self.marks.is_empty()
    }

    /// How many contexts have work in flight.
    pub fn contexts(&self) -> u8 {
        let mut contexts = Vec::new();
        for batch in self.marks.iter().map(|mark| &mark.batch).chain(&self.unmarked) {
            if !contexts.contains(&batch.context) {
                contexts.push(batch.context);
            }
        }
        contexts.len().try_into().unwrap_or(u8::MAX)
    }

    pub fn longest_wait(&self) -> Option<Duration> {
        self.marks.front().map(|mark| mark.made.elapsed())
    }

    pub fn set_horizon(&mut self, permit: Permit) {
        self.horizon = if permit.is_concurrent() { SHARED_HORIZON } else { HORIZON };
    }

    pub fn is_full(&self) -> bool {
        self.depth >= self.limit && Instant::now() < self.overdue
    }

    pub fn admits_more(&mut self) -> bool {
        let admits = !self.is_full();
        if admits {
            self.overdue = Instant::now() + self.stall;
        }
        admits
    }

    /// Work that is being captured only goes into a graph.
    #[inline]
    pub fn is_captured(&mut self, queue: Queue) -> bool {
        if self.captures.is_empty() {
            return false;
        }
        if self.captured != Some(queue) {
            self.captured = (self.driver.is_capturing(queue.stream) == Ok(true)).then_some(queue);
        }
        self.captured.is_some()
    }

    pub fn is_capturing(&self) -> bool {
        !self.captures.is_empty()
    }

    pub fn begin_capture(&mut self, queue: Queue) {
        self.mark();
        self.captures.push(queue);
    }

    pub fn end_capture(&mut self, queue: Queue) {
        self.captured = None;
        let found = self.captures.iter().position(|&capture| capture == queue);
        found.map(|index| self.captures.swap_remove(index));
    }

    /// A mark in the legacy stream would make later work on `queue` wait for all earlier work.
    pub fn would_order(&self, queue: Queue) -> bool {
        let is_other_legacy =
            |it: &Batch| it.queue.stream == Raw::LEGACY_STREAM && it.queue != queue;
        self.unmarked.as_ref().is_some_and(is_other_legacy)
    }

    #[inline]
    pub fn turn_to(&mut self, queue: Queue) {
        if self.unmarked.as_ref().is_some_and(|batch| batch.queue != queue) {
            self.mark();
        }
    }

    /// Counts a submission that the calling thread has just made.
    #[inline]
    pub fn add(&mut self, queue: Queue, permit: Permit) {
        let is_watched = permit != Permit::Free;
        self.turn_to(queue);
        let batch = self.unmarked.get_or_insert_with(|| {
            let mut context = Raw::NULL;
            drive!(self.driver, cuStreamGetCtx(queue.stream, &mut context)).ok();
            Batch { queue, context, count: 0, begun: Instant::now() }
        });
        // Work that is not watched is not counted, so it may never be seen to end.
        if is_watched || batch.count == 0 {
            batch.count += 1;
            self.depth += 1;
        }
        let is_complete = match permit {
            Permit::Free => false,
            Permit::Shared => batch.begun.elapsed() >= LONGEST_NAP,
            _ => batch.count >= self.limit / BATCHES_IN_LIMIT,
        };
        // No other thread can name this one's own stream, and any stream may join a capture.
        if queue.thread.is_some() || !self.captures.is_empty() || is_complete {
            self.mark();
        }
        if !is_watched && self.marks.len() >= MANY_MARKS {
            self.drop_earlier_marks();
        }
    }

    pub fn mark(&mut self) {
        let Some(batch) = self.unmarked.take() else { return };
        match self.record(&batch) {
            Ok(event) => {
                self.marks.push_back(Mark {
                    batch,
                    event,
                    depth: self.depth,
                    made: Instant::now(),
                });
            }
            // A context that has failed runs nothing more.
            Err(_) => self.depth -= batch.count,
        }
    }

    fn record(&mut self, batch: &Batch) -> Result<Raw, Status> {
        let driver = self.driver;
        let spare = self.spares.iter().rposition(|&(context, _)| context == batch.context);
        let mut event = spare.map_or(Raw::NULL, |index| self.spares.swap_remove(index).1);
        drive!(driver, cuCtxPushCurrent_v2(batch.context))?;
        let mut record = || {
            if event == Raw::NULL {
                drive!(driver, cuEventCreate(&mut event, event_flag::DISABLE_TIMING))?;
            }
            drive!(driver, cuEventRecord(event, batch.queue.stream))
        };
        let recorded = record();
        drive!(driver, cuCtxPopCurrent_v2(&mut Raw::default()))?;
        if recorded.is_err() && event != Raw::NULL {
            self.spares.push((batch.context, event));
        }
        recorded.map(|()| event)
    }

    /// A stream's last mark stands for all its others. Streams that are gone leave one each.
    fn drop_earlier_marks(&mut self) {
        let mut kept = VecDeque::<Mark>::new();
        while let Some(mark) = self.marks.pop_back() {
            let is_crowded = kept.len() >= MANY_MARKS / 2 && self.captures.is_empty();
            if kept.iter().any(|later| later.batch.queue == mark.batch.queue)
                || is_crowded && self.has_passed(&mark)
            {
                self.retire(&mark);
            } else {
                kept.push_front(mark);
            }
        }
        self.marks = kept;
    }

    fn has_passed(&self, mark: &Mark) -> bool {
        drive!(self.driver, cuEventQuery(mark.event)) != Err(Status::NOT_READY)
    }

    fn retire(&mut self, mark: &Mark) {
        self.depth -= mark.batch.count;
        self.spares.push((mark.batch.context, mark.event));
    }

    /// Retires the work that has finished, and says whether there was any.
    pub fn reap(&mut self) -> bool {
        let before = self.marks.len();
        // One stream may be held up while others run on.
        let mut held_up = Vec::new();
        for mark in std::mem::take(&mut self.marks) {
            if !held_up.contains(&mark.batch.queue) && self.has_passed(&mark) {
                self.retire(&mark);
                self.learn_from(&mark);
            } else {
                held_up.push(mark.batch.queue);
                self.marks.push_back(mark);
            }
        }
        self.marks.len() != before
    }

    /// Moves the limit towards as many submissions as take the horizon.
    fn learn_from(&mut self, mark: &Mark) {
        let took = mark.made.elapsed();
        let fitting = (self.horizon * mark.depth).as_nanos() / took.as_nanos().max(1);
        let fitting = u32::try_from(fitting).unwrap_or(u32::MAX);
        self.limit = fitting.min(self.limit * GROWTH).clamp(*LIMITS.start(), *LIMITS.end());
        self.stall = (2 * took / mark.depth.max(1)).max(SHORTEST_STALL);
        self.overdue = Instant::now() + self.stall;
    }

    /// What comes after a long pause may be quite different work.
    pub fn lower_limit(&mut self) {
        self.limit = *LIMITS.start();
    }

    /// The driver has destroyed this context's events and streams with it.
    pub fn forget(&mut self, context: Raw) {
        self.captured = None;
        self.marks.retain(|mark| mark.batch.context != context);
        self.spares.retain(|&(owner, _)| owner != context);
        self.depth = self.marks.iter().map(|mark| mark.batch.count).sum();
    }
}
