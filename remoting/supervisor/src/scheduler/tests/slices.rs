//! Where workers can set their time slices.

use super::*;

const SERVER: Habit = Habit::Periodic(0.001, 0.013);

fn card(tenants: &[(f64, &[Habit])]) -> Simulation {
    let card = Simulation { has_slices: true, ..Simulation::default() };
    tenants.iter().fold(card, |card, &(percent, habits)| card.with(percent, true, habits))
}

impl Simulation {
    fn slices(&self) -> Vec<u128> {
        self.processes.iter().map(|it| it.slice.length().as_micros()).collect()
    }

    /// For a permit, after the first.
    fn nobody_has_waited(&self) -> bool {
        self.processes.iter().all(|it| it.longest_wait <= 2.0 * STEP && it.launches > 0)
    }
}

#[test]
fn shares_hold_with_nobody_held_back() {
    let mut pair = card(&[(70.0, &[SHORT]), (30.0, &[Habit::Busy(0.1)])]);
    assert_near(&pair.run(5.0), &[70.0, 30.0], 1.0);
    assert_eq!(pair.slices(), [5040, 2160]);
    assert_near(&pair.loads, &[70.0, 30.0], 1.0);
    let mut four = card(&[(40.0, &[LONG]), (30.0, &[SHORT]), (20.0, &[LONG]), (10.0, &[SHORT])]);
    assert_near(&four.run(5.0), &[40.0, 30.0, 20.0, 10.0], 1.0);
    assert!(pair.nobody_has_waited() && four.nobody_has_waited());
}

#[test]
fn loads_are_right_when_the_round_of_slices_keeps_step_with_nvmls_samples() {
    // With their switches, the first two have rounds of 8 ms and 10 ms.
    for percents in [&[66.0, 34.0][..], &[52.0, 48.0], &[42.0, 33.0, 25.0], &[25.0; 4], &[50.0; 2]]
    {
        let mut card = card(&percents.iter().map(|&it| (it, &[LONG][..])).collect::<Vec<_>>());
        card.run(0.6);
        for _ in 0..20 {
            assert_near(&card.run(0.6), percents, 2.0);
            assert_near(&card.loads, percents, 2.0);
        }
    }
}

#[test]
fn slices_are_short_while_a_server_is_about_and_nothing_is_wasted_on_it() {
    let mut card = card(&[(25.0, &[SERVER]), (25.0, &[LONG]), (25.0, &[LONG])]);
    assert_near(&card.run(5.0), &[8.5, 45.7, 45.7], 0.5);
    assert_eq!(card.slices(), [2040; 3]);
    assert!(card.nobody_has_waited());
    card.processes[0].habit = Habit::Periodic(0.001, 1000.0);
    card.run(2.0);
    assert_eq!(card.slices()[1..], [10_000; 2]);
}

#[test]
fn slices_outgrow_the_length_that_the_card_keeps_exactly_only_if_all_are_alike() {
    let slices = |tenants: &[(f64, &[Habit])]| {
        let mut card = card(tenants);
        card.run(0.5);
        card.slices()
    };
    assert_eq!(slices(&[(25.0, &[LONG]), (25.0, &[LONG])]), [10_000; 2]);
    assert_eq!(slices(&[(25.0, &[LONG]), (20.0, &[LONG])]), [5040, 4000]);
    assert_eq!(slices(&[(25.0, &[LONG]), (25.0, &[LONG; 2])]), [5040, 2520, 2520]);
}

#[test]
fn processes_gain_a_vgpu_nothing() {
    // The last crowd runs and is held back for a second at a time, which a reading cuts into.
    let crowds = [&[SHORT; 3][..], &[SHORT; 8], &[LONG; 8], &[Habit::Busy(0.05); 8]];
    for (crowd, points) in crowds.into_iter().zip([1.0, 1.0, 1.0, 2.0]) {
        let mut card = card(&[(70.0, &[SHORT]), (30.0, crowd)]);
        assert_near(&card.run(16.0), &[70.0, 30.0], points);
        assert!(card.deaths().iter().all(Option::is_none));
    }
    assert_near(&card(&[(97.0, &[LONG]), (3.0, &[LONG])]).run(10.0), &[97.0, 3.0], 0.5);
}

#[test]
fn two_crowded_vgpus_leave_the_card_no_idle_time() {
    let percents = card(&[(50.0, &[LONG; 12]), (50.0, &[LONG; 16])]).run(10.0);
    assert!(percents.iter().sum::<f64>() > 99.0, "{percents:?}");
    assert_near(&percents, &[50.0, 50.0], 2.0);
}

#[test]
fn an_endless_kernel_gets_its_share_and_is_never_killed() {
    let mut pair = card(&[(30.0, &[Habit::Endless]), (70.0, &[SHORT])]);
    assert_near(&pair.run(30.0), &[30.0, 70.0], 1.0);
    let mut tiny = card(&[(1.0, &[Habit::Endless]), (99.0, &[SHORT])]);
    assert!(tiny.run(70.0)[1] > 89.0);
    let mut capped = card(&[]).with(25.0, false, &[Habit::Endless]);
    capped.run(20.0);
    assert!([pair, tiny, capped].iter().flat_map(Simulation::deaths).all(|it| it.is_none()));
}

#[test]
fn endless_kernels_are_ended_when_they_are_too_many_for_the_share() {
    let mut card = card(&[(30.0, &[Habit::Endless; 16]), (70.0, &[SHORT])]);
    card.run(30.0);
    assert_near(&card.run(5.0), &[30.0, 70.0], 5.0);
    assert_eq!((card.deaths()[0], card.deaths()[15]), (None, Some(Offence::Debt)));
}

#[test]
fn without_burst_a_vgpu_gets_its_share_alone_or_not() {
    for habit in [SHORT, LONG, Habit::Busy(0.05)] {
        assert_near(&card(&[]).with(25.0, false, &[habit]).run(10.0), &[25.0], 1.0);
        let mut pair = card(&[(25.0, &[LONG])]).with(25.0, false, &[habit]);
        assert_near(&pair.run(10.0), &[75.0, 25.0], 1.0);
    }
}

#[test]
fn a_vgpu_is_not_watched_once_its_neighbour_has_gone() {
    let mut card = card(&[(10.0, &[SHORT]), (90.0, &[Habit::Periodic(0.1, 1000.0)])]);
    card.run(0.5);
    assert_eq!(card.processes[0].permit, Permit::Shared);
    assert_near(&card.run(2.0), &[100.0, 0.0], 0.1);
    assert!(card.processes[0].permit == Permit::Free && card.scheduler.is_settled());
}

#[test]
fn nobody_is_held_back_for_work_that_waits_off_the_card() {
    let mut card = card(&[(90.0, &[Habit::Blocked]), (10.0, &[LONG; 8])]);
    card.run(20.0);
    assert_near(&card.run(5.0), &[0.0, 100.0], 0.5);
}

#[test]
fn a_kernel_that_waits_for_its_successor_gets_it_in_the_end() {
    let mut card = card(&[]).with(10.0, false, &[Habit::Interlocked(0.5)]);
    card.run(5.0);
    assert_eq!(card.processes[0].launches, 2);
}

#[test]
fn a_worker_that_hides_its_work_is_killed() {
    let mut card = card(&[(50.0, &[Habit::Silent]), (50.0, &[SHORT])]);
    card.run(20.0);
    assert_eq!(card.deaths(), [Some(Offence::Theft), None]);
}

#[test]
fn one_that_hides_it_within_small_slices_gains_little_and_is_killed_later() {
    let mut card = card(&[(10.0, &[LONG]), (90.0, &[SHORT])]);
    card.run(0.5);
    card.processes[0].habit = Habit::Silent;
    assert_near(&card.run(15.0), &[10.0, 90.0], 2.0);
    card.run(60.0);
    assert_eq!(card.deaths(), [Some(Offence::Theft), None]);
}

#[test]
fn one_worker_cannot_make_the_others_take_turns() {
    let mut card = card(&[(70.0, &[SHORT]), (30.0, &[SHORT])]);
    card.scheduler.hear(1, Report::Slices(false));
    card.run(1.0);
    assert_eq!(
        (card.scheduler.has_slices(), card.processes[0].permit),
        (Some(true), Permit::Shared)
    );
}
