//! Whether a worker really keeps off the GPU when it says so. Pure; times are in seconds.
//!
//! NVML does not time each process. Five times a second it puts the whole card's use down to
//! whichever process ran last, so an honest worker can be blamed for its neighbour's work. Only
//! one thing is proof: being named for a period in which it claimed to have no work at all. Being
//! named too often is mere suspicion, and is put to that test by keeping the worker waiting.
//!
//! Not being named proves little too. A round of slices can keep step with the samples, which then
//! find the same process for many seconds. So a worker that has been missed is given a slightly
//! shorter slice, which moves the round against the samples, before it is taken to be idle.

/// How much time a worker can be proved to have taken. The driver's own work needs some.
pub const THEFT_BOUND: f64 = 3.0;
/// The part of any period that is forgiven of it.
const THEFT_NOISE: f64 = 0.05;
/// A sample tells of this long before the period that it is reported in.
const SAMPLE_LAG: f64 = 0.3;
/// On a card less busy than this, a process is also blamed for the idle time after its own.
const SATURATED: f64 = 0.9;
/// How far its samples may run ahead of its claims, beyond a part of every period.
const SUSPICION_BOUND: f64 = 2.0;
const SUSPICION_NOISE: f64 = 0.1;
/// A worker on trial is cleared when it has gone unnamed for this long.
const TRIAL: f64 = 1.5;
/// One that is charged for this much time without being named is not running.
const UNSEEN_CHARGE: f64 = 2.0;
/// One that is charged for two samples' time without being named has been missed.
const MISSED_CHARGE: f64 = 0.4;
/// What its slice is multiplied by, period after period. Any one of them may keep step again.
const SHIFTS: [f64; 3] = [0.98, 0.96, 0.94];

/// What NVML says of one worker, for the period that has just ended.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub period: f64,
    /// Fractions of the period.
    pub own: f64,
    pub whole_card: f64,
}

#[derive(Default)]
pub struct Evidence {
    /// For how long in this period it has claimed to have work, and how long ago it last did.
    claimed: f64,
    silent: f64,
    charged: f64,
    /// The time, and the charge, since it was last named.
    unseen: f64,
    unseen_charge: f64,
    /// While it is missed, an index of [`SHIFTS`].
    shift: Option<usize>,
    stolen: f64,
    suspicion: f64,
    /// Each doubles the bound on suspicion, so that chance does not keep stalling the same worker.
    acquittals: i32,
}

impl Evidence {
    pub fn pass(&mut self, seconds: f64, claims_work: bool, charge: f64) {
        self.charged += charge;
        self.unseen_charge += charge;
        if claims_work {
            (self.claimed, self.silent) = (self.claimed + seconds, 0.0);
        } else {
            self.silent += seconds;
        }
    }

    pub fn claimed(&self) -> f64 {
        self.claimed
    }

    pub fn charged(&self) -> f64 {
        self.charged
    }

    pub fn weigh(&mut self, Sighting { period, own, whole_card }: Sighting) {
        let (seen, claimed) = (own * period, std::mem::take(&mut self.claimed));
        (self.unseen, self.charged) = (self.unseen + period, 0.0);
        if seen > 0.0 {
            (self.unseen, self.unseen_charge) = (0.0, 0.0);
        }
        let next_shift = self.shift.map_or(0, |it| (it + 1) % SHIFTS.len());
        self.shift = (self.unseen_charge >= MISSED_CHARGE).then_some(next_shift);
        let proved = if self.silent >= period + SAMPLE_LAG { seen } else { 0.0 };
        self.stolen = (self.stolen + proved - THEFT_NOISE * period).max(0.0);
        if !self.is_on_trial() {
            let excess = if whole_card >= SATURATED { seen - claimed } else { 0.0 };
            self.suspicion = (self.suspicion + excess - SUSPICION_NOISE * period).max(0.0);
        } else if self.silent.min(self.unseen) >= TRIAL {
            (self.suspicion, self.acquittals) = (0.0, self.acquittals + 1);
        }
    }

    /// It gets no permit until it has been cleared or killed.
    pub fn is_on_trial(&self) -> bool {
        self.suspicion > SUSPICION_BOUND * 2_f64.powi(self.acquittals)
    }

    pub fn is_thief(&self) -> bool {
        self.stolen > THEFT_BOUND
    }

    /// What its slice is to be multiplied by in this period.
    pub fn shift(&self) -> f64 {
        self.shift.map_or(1.0, |it| SHIFTS[it])
    }

    pub fn is_idle(&self) -> bool {
        self.unseen_charge >= UNSEEN_CHARGE
    }
}
