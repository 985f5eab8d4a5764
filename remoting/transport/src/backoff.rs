use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

thread_local! {
    /// Whether another thread took this one's core when it was last offered.
    static SHARES_CORE: Cell<bool> = const { Cell::new(false) };
}

/// Waiting for the other end without its help: spin, then sleep for longer and longer.
#[derive(Clone, Copy)]
pub struct Backoff {
    spin_for: Duration,
    /// A nap is this fraction of the wait so far, which bounds what sleeping adds to it.
    nap_fraction: u32,
    longest_nap: Duration,
    polls: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// For a worker, whose processors are the host's and are paid for by nobody.
    pub const THRIFTY: Self = Self {
        nap_fraction: 16,
        longest_nap: Duration::from_micros(80),
        ..Self::new(Duration::from_micros(100))
    };

    /// For a worker that waits for a request. Its nap is most of what a request after a pause loses.
    pub const ATTENTIVE: Self = Self { longest_nap: Duration::from_micros(25), ..Self::THRIFTY };

    /// Polls between looks at the clock.
    const POLLS: u32 = 16;
    /// Past this, the other end may be waiting for this very core.
    const YIELD_AFTER: Duration = Duration::from_micros(40);
    /// A yield that takes this long has let another thread run.
    const SHORTEST_SWITCH: Duration = Duration::from_micros(2);

    pub const fn new(spin_for: Duration) -> Self {
        let longest_nap = Duration::from_millis(10);
        Self { spin_for, nap_fraction: 512, longest_nap, polls: 0, since: None }
    }

    /// Lets some time pass before the next poll.
    #[inline]
    pub fn pause(&mut self) {
        if self.polls < Self::POLLS {
            self.polls += 1;
            hint::spin_loop();
        } else {
            self.give_way();
        }
    }

    fn give_way(&mut self) {
        let waited = self.waiting();
        if waited >= self.spin_for {
            return self.nap(waited);
        }
        self.polls = 0;
        if waited >= Self::YIELD_AFTER || SHARES_CORE.get() {
            // Not through the C library, since a worker replaces its function.
            rustix::thread::sched_yield();
            SHARES_CORE.set(self.waiting() - waited >= Self::SHORTEST_SWITCH);
        }
    }

    /// For a caller that spins by itself, on something that needs no core.
    pub fn nap_if_due(&mut self) {
        let waited = self.waiting();
        if waited >= self.spin_for {
            self.nap(waited);
        }
    }

    fn nap(&self, waited: Duration) {
        thread::sleep((waited / self.nap_fraction).min(self.longest_nap));
    }

    fn waiting(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    /// It looks at the clock only when a pause does.
    #[inline]
    pub fn has_lasted(&self, time: Duration) -> bool {
        self.polls == Self::POLLS && self.since.is_some_and(|since| since.elapsed() >= time)
    }
}
