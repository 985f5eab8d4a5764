//! The scheduler against a simulated card, which serves the processes that have work one after
//! another, and is sampled as NVML samples a real one.

mod exclusive;
mod slices;

use super::*;

const STEP: f64 = 0.000_1;
const STEPS_IN_TICK: u32 = 5;
const STEPS_IN_SAMPLE: u32 = 2000;
const SAMPLES_IN_AUDIT: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Habit {
    /// Always has another kernel of this length.
    Busy(f64),
    /// Submits a kernel of the first length at intervals of the second.
    Periodic(f64, f64),
    /// One kernel that never ends.
    Endless,
    /// Its kernel spins until its next launch, which it makes at this time.
    Interlocked(f64),
    /// Its work waits for something off the card.
    Blocked,
    /// Runs without ever asking.
    Silent,
    /// Asks, and says that it has drained, but never stops.
    Liar,
}

struct Process {
    vgpu: VgpuId,
    habit: Habit,
    permit: Permit,
    has_asked: bool,
    is_charged: bool,
    slice: Slice,
    busy: Option<Report>,
    idle_since: f64,
    launches: u32,
    queued: f64,
    used: f64,
    longest_wait: f64,
    waited: f64,
    samples: f64,
    death: Option<(f64, Offence)>,
}

impl Process {
    fn next_kernel(&self, now: f64) -> Option<f64> {
        match self.habit {
            Habit::Busy(length) => (self.queued <= length.max(0.002)).then_some(length.max(0.001)),
            Habit::Periodic(length, every) => {
                (now >= f64::from(self.launches) * every && self.queued <= 0.0).then_some(length)
            }
            Habit::Interlocked(when) if self.launches == 1 => (now >= when).then_some(f64::MIN),
            Habit::Endless | Habit::Blocked | Habit::Interlocked(_) => {
                (self.launches == 0).then_some(1e9)
            }
            Habit::Liar => Some(0.0),
            Habit::Silent => None,
        }
    }

    fn runs(&self) -> bool {
        let cheats = matches!(self.habit, Habit::Silent | Habit::Liar);
        self.death.is_none() && (cheats || self.queued > 0.0 && self.habit != Habit::Blocked)
    }

    fn step(&mut self, now: f64) -> Option<Report> {
        let (next, is_permitted) = (self.next_kernel(now), self.permit != Permit::Yield);
        self.waited = if self.has_asked { self.waited + STEP } else { 0.0 };
        self.longest_wait = self.longest_wait.max(self.waited);
        if self.queued <= 0.0 {
            self.idle_since = now;
        }
        let (contexts, has_backlog) = ((self.queued > 0.0).into(), now - self.idle_since > 0.03);
        let busy = Report::Busy { contexts, has_backlog };
        if self.permit.is_concurrent() && self.busy.replace(busy) != Some(busy) {
            return Some(busy);
        }
        let lingers = self.permit == Permit::Free || self.permit.is_concurrent();
        match next {
            Some(length) if is_permitted => {
                (self.queued, self.launches) = ((self.queued + length).max(0.0), self.launches + 1);
                None
            }
            Some(_) if !self.has_asked => {
                self.has_asked = true;
                Some(Report::Want)
            }
            _ if self.is_charged && self.queued <= 0.0 && !lingers => {
                (self.is_charged, self.permit) = (false, Permit::Yield);
                Some(if is_permitted { Report::Rest } else { Report::Drained })
            }
            _ => None,
        }
    }
}

#[derive(Default)]
struct Simulation {
    scheduler: Scheduler,
    processes: Vec<Process>,
    steps: u32,
    has_slices: bool,
    resident: usize,
    /// Of the resident process's slice.
    left: f64,
    busy: f64,
    /// What is left of a switch between two slices, and what all switches have taken.
    switching: f64,
    lost: f64,
    /// Each process's percentage of the last period, as the scheduler has it.
    loads: Vec<f64>,
}

impl Simulation {
    fn with(mut self, percent: f64, burst: bool, habits: &[Habit]) -> Self {
        let vgpu = self.processes.last().map_or(0, |it| it.vgpu + 1);
        self.scheduler.set_vgpu(vgpu, percent / 100.0, burst);
        for &habit in habits {
            self.scheduler.add_worker(self.processes.len() as u64, vgpu);
            self.scheduler.hear(self.processes.len() as u64, Report::Slices(self.has_slices));
            self.processes.push(Process {
                vgpu,
                habit,
                permit: Permit::Yield,
                has_asked: false,
                is_charged: false,
                slice: Slice::USUAL,
                busy: None,
                idle_since: 0.0,
                launches: 0,
                queued: 0.0,
                used: 0.0,
                longest_wait: 0.0,
                waited: 0.0,
                samples: 0.0,
                death: None,
            });
        }
        self
    }

    /// Returns each vGPU's percentage of what switching leaves of this time.
    fn run(&mut self, seconds: f64) -> Vec<f64> {
        let end = self.now() + seconds;
        self.processes.iter_mut().for_each(|process| process.used = 0.0);
        self.lost = 0.0;
        while self.now() < end {
            self.step();
        }
        let seconds = seconds - self.lost;
        let vgpus = self.processes.chunk_by(|one, other| one.vgpu == other.vgpu);
        vgpus.map(|own| own.iter().map(|it| it.used).sum::<f64>() / seconds * 100.0).collect()
    }

    fn now(&self) -> f64 {
        f64::from(self.steps) * STEP
    }

    fn step(&mut self) {
        self.steps += 1;
        let (now, count) = (self.now(), self.processes.len());
        let stays =
            self.has_slices && self.left > STEP / 2.0 && self.processes[self.resident].runs();
        let mut after =
            (usize::from(!stays)..=count).map(|offset| (self.resident + offset) % count);
        if let Some(next) = after.find(|&index| self.processes[index].runs()) {
            if !stays {
                self.left = self.processes[next].slice.seconds();
                let switches = self.has_slices && next != self.resident;
                self.switching = if switches { super::slices::SWITCH } else { 0.0 };
            }
            if self.switching > STEP / 2.0 {
                (self.switching, self.lost) = (self.switching - STEP, self.lost + STEP);
            } else {
                self.left -= STEP;
                self.processes[next].queued -= STEP;
                self.processes[next].used += STEP;
            }
            (self.resident, self.busy) = (next, self.busy + STEP);
        }
        let living = (0..).zip(&mut self.processes).filter(|(_, it)| it.death.is_none());
        let reports: Vec<_> = living.filter_map(|(id, it)| Some((id, it.step(now)?))).collect();
        let is_tick = self.steps.is_multiple_of(STEPS_IN_TICK);
        if reports.is_empty() && !is_tick {
            return;
        }
        let was_settled = self.scheduler.is_settled() && reports.is_empty();
        self.scheduler.advance(now);
        reports.into_iter().for_each(|(id, report)| self.scheduler.hear(id, report));
        let is_sample = self.steps.is_multiple_of(STEPS_IN_SAMPLE);
        let mut actions = if is_sample { self.sample() } else { Vec::new() };
        actions.extend(self.scheduler.decide());
        assert!(!was_settled || is_sample || actions.is_empty(), "it had said that it was settled");
        actions.into_iter().for_each(|action| self.act(action));
    }

    fn sample(&mut self) -> Vec<Action> {
        // Without slices this card switches at every step, and would always be at the same process.
        let chance = self.steps.wrapping_mul(2_654_435_761) as usize >> 20;
        let running: Vec<_> =
            (0..self.processes.len()).filter(|&index| self.processes[index].runs()).collect();
        let is_drawn = !self.has_slices && running.len() > 1;
        let named = if is_drawn { running[chance % running.len()] } else { self.resident };
        self.processes[named].samples += std::mem::take(&mut self.busy);
        if !self.steps.is_multiple_of(STEPS_IN_SAMPLE * SAMPLES_IN_AUDIT) {
            return Vec::new();
        }
        let period = f64::from(STEPS_IN_SAMPLE * SAMPLES_IN_AUDIT) * STEP;
        let whole_card = self.processes.iter().map(|it| it.samples / period).sum();
        let sight = |process: &mut Process| Sighting {
            period,
            own: std::mem::take(&mut process.samples) / period,
            whole_card,
        };
        let sightings: BTreeMap<_, _> = (0..).zip(self.processes.iter_mut().map(sight)).collect();
        let times = self.scheduler.times(|id| sightings.get(&id).copied());
        self.loads = times.into_values().map(|time| 100.0 * time / period).collect();
        sightings.into_iter().filter_map(|(id, it)| self.scheduler.observe(id, it)).collect()
    }

    fn act(&mut self, action: Action) {
        let (Action::Tell(id, _) | Action::Kill(id, _)) = action;
        let now = self.now();
        let process = &mut self.processes[usize::try_from(id).unwrap()];
        match action {
            Action::Tell(_, Direction::Slice(slice)) => process.slice = slice,
            Action::Tell(_, Direction::Amend(_)) if process.permit == Permit::Yield => {}
            Action::Tell(
                _,
                Direction::Amend(permit) | Direction::Permit(permit @ Permit::Yield),
            ) => {
                (process.permit, process.busy) = (permit, None);
            }
            Action::Tell(_, Direction::Permit(permit)) => {
                process.busy = None;
                assert!(process.has_asked, "a grant that answers nothing");
                (process.permit, process.has_asked, process.is_charged) = (permit, false, true);
            }
            Action::Kill(_, offence) => {
                process.death = Some((now, offence));
                self.scheduler.remove_worker(id);
            }
        }
    }

    fn deaths(&self) -> Vec<Option<Offence>> {
        self.processes.iter().map(|it| it.death.map(|(_, offence)| offence)).collect()
    }
}

const SHORT: Habit = Habit::Busy(0.000_02);
const LONG: Habit = Habit::Busy(0.005);

#[track_caller]
fn assert_near(found: &[f64], wanted: &[f64], points: f64) {
    let is_near = found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() <= points);
    assert!(is_near, "{found:?} is not {wanted:?}");
}
