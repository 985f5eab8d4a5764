//! Sharing by time slices: every vGPU submits work at once, and the card divides its own time.
//!
//! The card serves each context that has work for one slice, interrupts it even in mid-kernel, and
//! passes over those that have none. So each vGPU is given slices in proportion to its share, which
//! its busy contexts divide among themselves. Nothing is wasted on a tenant that pauses.
//!
//! For example, A has 70% and B has 30%. If both have a backlog, A's context gets 5 ms and B's
//! gets 2.2 ms. If B only serves requests now and then, they get 2.9 and 1.2 ms: more switching,
//! but B waits less.
//!
//! If B has eight busy contexts, each should get 0.27 ms, which is less than the shortest slice.
//! B is then *crowded*: it takes more than its share whenever it runs. That excess is counted, and B
//! is held back until A has made up for it.

use remoting_transport::turn::{Direction, Permit, Slice};

use super::{Action, CREDIT, DEBT_BOUND, Offence, Scheduler, TURN, VgpuTime, Work, WorkerTime};
use crate::VgpuId;

/// No round of slices is made longer than this for the sake of efficiency.
const LONGEST_ROUND: f64 = 0.020;
/// A slice shrinks at once, and grows only after this long, since each change costs the driver time.
const GROWTH_DELAY: f64 = 0.1;
/// A crowded vGPU is held back anyway, so on a saturated card it need not switch as often as it might.
const CROWDED_SLICE: f64 = 0.0015;
/// About what the card loses each time that it turns to another context.
pub(super) const SWITCH: f64 = 0.0002;
/// Work that goes on for this long after a yield cannot be held back.
const OVERRUN: f64 = 0.5;
/// The most excess that is remembered, unless kernels run on that cannot be held back.
const USUAL_EXCESS: f64 = 0.5;

impl VgpuTime {
    fn busy_contexts(&self) -> f64 {
        self.workers.values().map(WorkerTime::busy_contexts).sum()
    }

    /// Its work is not merely waiting for something off the card.
    fn wants_time(&self) -> bool {
        let runs = |it: &WorkerTime| it.is_on_card() && !it.evidence.is_idle();
        self.allowance >= 0.0 && self.is_waiting() || self.workers.values().any(runs)
    }

    fn has_backlog(&self) -> bool {
        self.is_held || self.workers.values().any(|it| it.has_backlog && it.work != Work::None)
    }

    /// Counts the workers that may become busy at any moment too.
    fn is_crowded(&self, scale: f64) -> bool {
        let present = self.workers.values().filter(|it| it.has_asked || it.work != Work::None);
        let contexts: f64 = present.map(|it| it.busy_contexts().max(1.0)).sum();
        contexts * Slice::SHORTEST.seconds() > self.share * scale + 1e-9
    }
}

impl Scheduler {
    /// Whether nobody is about who waits for single results.
    fn is_saturated(&self) -> bool {
        self.vgpus.values().filter(|it| it.was_active(self.now)).all(VgpuTime::has_backlog)
    }

    /// The time that all of the card's share is worth in one round of slices.
    fn scale(&self) -> f64 {
        let present = || self.vgpus.values().filter(|it| it.was_active(self.now));
        let shares = || present().map(|it| it.share);
        let (count, total) = (present().map(|_| 1.0).sum::<f64>(), shares().sum::<f64>());
        let largest = shares().fold(f64::MIN_POSITIVE, f64::max);
        let are_equal = present().all(|it| it.share >= largest && it.busy_contexts() <= 1.0);
        let longest = if are_equal { Slice::LONGEST } else { Slice::LONGEST_EXACT };
        let longest = longest.seconds() / largest;
        let usual = Slice::USUAL.seconds() * count / total;
        let uncrowded = Slice::SHORTEST.seconds() / shares().fold(1.0, f64::min);
        let efficient = if self.is_saturated() { LONGEST_ROUND / total } else { 0.0 };
        usual.max(uncrowded).max(efficient).min(longest)
    }

    pub(super) fn count_excess(&mut self, elapsed: f64) {
        let (now, scale) = (self.now, self.scale());
        let due = |vgpu: &VgpuTime| if vgpu.wants_time() { vgpu.share * scale } else { 0.0 };
        let taken = |vgpu: &VgpuTime| if vgpu.wants_time() { vgpu.weight(true) } else { 0.0 };
        let all_due: f64 = self.vgpus.values().map(due).sum();
        let all_taken: f64 = self.vgpus.values().map(taken).sum();
        // The card switches far more often while a crowd runs than while it is held back.
        let wanting = self.vgpus.values().filter(|it| it.wants_time());
        let contexts: f64 = wanting.map(VgpuTime::busy_contexts).sum();
        let useful = if contexts > 1.0 { all_taken / (all_taken + contexts * SWITCH) } else { 1.0 };
        for vgpu in self.vgpus.values_mut() {
            let (others, fair) = (all_due - due(vgpu), vgpu.share * scale);
            if others > 1e-9 {
                let had = if taken(vgpu) > 0.0 { taken(vgpu) / all_taken } else { 0.0 };
                let excess = had - fair / (fair + others);
                // What a neighbour that is held back leaves is no excess of a vGPU within its slices.
                let excess = if taken(vgpu) > fair + 1e-9 { excess } else { excess.min(0.0) };
                let overruns = vgpu.workers.values().any(|it| it.has_drained_for(OVERRUN, now));
                let most = if overruns { 2.0 * DEBT_BOUND } else { vgpu.excess.max(USUAL_EXCESS) };
                vgpu.excess = (vgpu.excess + useful * elapsed * excess).clamp(-CREDIT, most);
            }
            vgpu.is_held = vgpu.excess > if vgpu.is_held { 0.0 } else { TURN };
        }
    }

    pub(super) fn decide_slices(&mut self) -> Vec<Action> {
        let (now, scale, most_deserving) = (self.now, self.scale(), self.most_deserving());
        let permits: Vec<_> =
            self.vgpus.iter().map(|(&id, it)| self.permit(id, it, scale)).collect();
        let (is_saturated, mut actions) = (self.is_saturated(), Vec::new());
        for ((&id, vgpu), permit) in self.vgpus.iter_mut().zip(permits) {
            if matches!(permit, Permit::Free | Permit::Metered) {
                // Nobody is left to owe anything to.
                (vgpu.excess, vgpu.is_held) = (0.0, false);
            }
            actions.extend(vgpu.thin_out(now));
            let debt = vgpu.excess.max(-vgpu.allowance);
            if vgpu.needs_last_chance(debt, now) {
                vgpu.last_chance = Some(now);
            }
            let is_held =
                vgpu.is_held && most_deserving.is_some_and(|it| it != id) || vgpu.is_capped;
            let has_chance = vgpu.last_chance.is_some_and(|then| now - then < TURN);
            let is_shared = permit.is_concurrent();
            let permit = if is_held && !has_chance { Permit::Yield } else { permit };
            let joining = vgpu.workers.values().filter(|it| it.is_waiting() && !it.is_on_card());
            let contexts = vgpu.busy_contexts() + joining.map(|_| 1.0).sum::<f64>();
            let overruns = vgpu.workers.values().any(|it| it.has_drained_for(OVERRUN, now));
            let is_lengthened = is_saturated && vgpu.is_crowded(scale) && !overruns;
            let slice =
                if is_lengthened { CROWDED_SLICE } else { vgpu.share * scale / contexts.max(1.0) };
            for (&id, worker) in &mut vgpu.workers {
                let shift = if worker.has_backlog { worker.evidence.shift() } else { 1.0 };
                let slice = Slice::within(slice * shift);
                let resized = is_shared.then(|| worker.resize(slice, now)).flatten();
                let directions = [worker.direct(permit, now), resized];
                actions.extend(directions.into_iter().flatten().map(|it| Action::Tell(id, it)));
            }
        }
        actions
    }

    /// Of those that want time. If they all have an excess, the one with the least runs on.
    fn most_deserving(&self) -> Option<VgpuId> {
        let wanting = self.vgpus.iter().filter(|(_, it)| it.wants_time());
        let order = |it: &VgpuTime| if it.is_held { it.excess } else { f64::MIN };
        wanting.min_by(|(_, one), (_, other)| order(one).total_cmp(&order(other))).map(|it| *it.0)
    }

    /// The permit that it has while it is not held back.
    fn permit(&self, id: VgpuId, vgpu: &VgpuTime, scale: f64) -> Permit {
        let is_alone = vgpu.is_active() && self.is_alone(id);
        let is_unweighted = |it: &WorkerTime| it.has_slices == Some(false) && it.work != Work::None;
        match (is_alone, vgpu.burst) {
            (true, true) => Permit::Free,
            (true, false) => Permit::Metered,
            (false, true)
                if !vgpu.is_crowded(scale) && !vgpu.workers.values().any(is_unweighted) =>
            {
                Permit::Shared
            }
            (false, _) => Permit::Bounded,
        }
    }
}

impl VgpuTime {
    /// One kernel may run for ever. But so many at once that even the shortest slices give them more
    /// than the vGPU's share cannot be held back, so the newest is ended.
    fn thin_out(&mut self, now: f64) -> Option<Action> {
        let mut overrunning =
            self.workers.iter().filter(|(_, it)| it.has_drained_for(DEBT_BOUND, now));
        let contexts: f64 = overrunning.clone().map(|(_, it)| it.busy_contexts()).sum();
        let (&newest, _) = overrunning.next_back()?;
        (self.excess > DEBT_BOUND && contexts > 1.0).then(|| {
            self.workers.remove(&newest);
            self.excess -= 5.0 * TURN;
            Action::Kill(newest, Offence::Debt)
        })
    }
}

impl WorkerTime {
    fn direct(&mut self, permit: Permit, now: f64) -> Option<Direction> {
        let permit = if self.evidence.is_on_trial() { Permit::Yield } else { permit };
        match (self.work == Work::Permitted, permit) {
            (true, Permit::Yield) => Some(self.stop(now)),
            (true, _) => (self.permit != permit).then(|| {
                (self.permit, self.contexts) = (permit, self.contexts.max(1));
                Direction::Amend(permit)
            }),
            (false, Permit::Yield) => None,
            (false, _) => self.has_asked.then(|| self.grant(permit)),
        }
    }

    fn resize(&mut self, wanted: Slice, now: f64) -> Option<Direction> {
        if self.slice.is_some_and(|slice| wanted <= slice) {
            self.may_grow_at = now + GROWTH_DELAY;
        }
        let is_due =
            self.slice.is_none_or(|it| wanted < it || wanted > it && now >= self.may_grow_at);
        (is_due && self.is_on_card()).then(|| {
            (self.slice, self.may_grow_at) = (Some(wanted), now + GROWTH_DELAY);
            Direction::Slice(wanted)
        })
    }
}
