//! Swappable VMs that hold more than a resident one has left of the card.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use remoting_client::Residence::{self, Parked, Resident, Swapped};
use test_cuda_driver::{MEMORY_BYTES, Sabotage};

use crate::holdings::OTHER_MIB;
use crate::host::{Host, Vm, kill};
use crate::restarts::kill_the_supervisor;
use crate::rig::{MIB, eventually};
use crate::tenant::{OUT_OF_MEMORY, Tenant, UNAVAILABLE};

/// What the resident VM leaves, and each swappable one's quota.
const ROOM: usize = 32;

fn register(host: &Host, id: &str, mebibytes: usize, more: &[&str]) {
    host.register_with(
        id,
        &[&["--memory-mib", &mebibytes.to_string(), "--share", "20"], more].concat(),
    );
}

fn leave_room(host: &Host, mebibytes: usize) {
    register(host, "resident", usize::try_from(MEMORY_BYTES >> 20).unwrap() - mebibytes, &[]);
}

fn crowded<const COUNT: usize>(room: usize) -> (Host, [Vm; COUNT]) {
    let host = Host::new();
    leave_room(&host, room);
    let vms = std::array::from_fn(|index| {
        register(&host, ["a", "b", "c"][index], room, &["--swappable"]);
        host.boot(["a", "b", "c"][index])
    });
    (host, vms)
}

/// A program that holds 27 MiB, of which 1 MiB leaves only by parking.
fn holder(vm: &Vm) -> Tenant {
    let mut tenant = vm.tenant();
    tenant.ask("fill 16");
    tenant
}

/// Its residence, its memory, and the part of that which is swapped. The supervisor hears of each
/// separately, and so is right only a moment after a swap.
fn expect_figures(host: &Host, id: &str, expected: (Residence, u64, u64)) {
    eventually(|| {
        let figures = host.figures(id);
        (figures.residence, figures.memory_bytes, figures.swapped_bytes) == expected
    });
}

#[test]
fn tenants_that_hold_nearly_three_times_the_room_answer_in_any_order() {
    let (host, vms) = crowded::<3>(ROOM);
    let mut tenants = vms.each_ref().map(holder);
    for index in [0, 1, 2, 1, 0, 0, 2, 0, 1, 2, 2, 1] {
        tenants[index].ask("check");
        assert!(["a", "b", "c"].map(|id| host.on_card(id)).iter().sum::<usize>() <= ROOM * MIB);
    }
    let held = (16 + OTHER_MIB as u64) << 20;
    expect_figures(&host, "b", (Resident, held, 0));
    expect_figures(&host, "c", (Swapped, held, held - (1 << 20)));
    let awake = host.figures("b");
    assert_eq!(awake.wakes.count, 4);
    assert!((1..=awake.wakes.longest_microseconds).contains(&awake.wakes.last_microseconds));

    // Asking about it wakes nobody, and its whole quota is still its own.
    assert_eq!(tenants[2].ask("residence"), Swapped as usize);
    assert_eq!([tenants[2].ask("total"), tenants[2].ask("residence")], [ROOM, Swapped as usize]);
    assert_eq!([tenants[2].ask("free"), tenants[2].ask("take 6")], [5, OUT_OF_MEMORY]);
    assert_eq!([tenants[2].ask("take 4"), tenants[2].ask("array 1")], [0, 0]);
    assert_eq!(["a", "b"].map(|id| host.on_card(id)), [0; 2]);
    ["a", "b"].into_iter().for_each(|id| expect_figures(&host, id, (Parked, held, held)));
    tenants.iter_mut().for_each(|tenant| _ = tenant.ask("check"));
}

#[test]
fn an_allocation_of_several_blocks_moves_piece_by_piece() {
    let (_host, vms) = crowded::<2>(160);
    let mut tenants = vms.each_ref().map(Vm::tenant);
    for order in ["fill 132", "check"] {
        tenants.iter_mut().for_each(|tenant| _ = tenant.ask(order));
    }
}

#[test]
fn busy_tenants_take_turns_and_a_resident_one_is_never_disturbed() {
    let (host, vms) = crowded::<2>(ROOM);
    let resident_vm = host.boot("resident");
    let mut resident = resident_vm.tenant().computing();
    let mut tenants = vms.each_ref().map(|vm| holder(vm).computing());
    for _ in 0..2 {
        tenants.iter_mut().chain([&mut resident]).for_each(Tenant::goes_on);
    }
    for tenant in &mut tenants {
        tenant.ask("stop");
        tenant.ask("check");
    }
    assert!(["a", "b"].iter().all(|id| host.figures(id).wakes.count >= 2));
    assert_eq!(
        (host.figures("resident").residence, host.figures("resident").wakes.count),
        (Resident, 0)
    );
}

#[test]
fn a_resident_vm_has_its_memory_by_the_time_that_it_is_registered() {
    let host = Host::new();
    let vms = ["a", "b"].map(|id| {
        register(&host, id, ROOM, &["--swappable"]);
        host.boot(id)
    });
    let mut tenants = vms.each_ref().map(|vm| holder(vm).computing());
    leave_room(&host, ROOM);
    assert!(host.on_card("a").min(host.on_card("b")) <= ROOM * MIB / 2);
    tenants.iter_mut().for_each(Tenant::goes_on);
}

#[test]
fn shared_memory_stays_shared_and_outlives_its_exporter_while_swapped() {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let (mut importer, mut exporter, mut third) = (vm.tenant(), vm.tenant(), vm.tenant());
    exporter.ask("export 20");
    [&mut importer, &mut third].into_iter().for_each(|it| _ = it.ask("import"));
    let mut neighbour = holder(&other_vm);
    assert_eq!([exporter.ask("count"), importer.ask("count"), third.ask("count")], [1, 2, 3]);
    assert_eq!(third.ask("free"), ROOM - 20);

    neighbour.ask("check");
    drop(exporter);
    eventually(|| host.workers("a").len() == 2);
    expect_figures(&host, "a", (Swapped, 20 << 20, 20 << 20));
    assert_eq!(host.on_card("a"), 0);
    assert_eq!([third.ask("count"), importer.ask("count"), third.ask("free")], [4, 5, ROOM - 20]);
    neighbour.ask("check");
    drop((importer, third));
    eventually(|| host.figures("a").memory_bytes == 0);
}

#[test]
fn a_tenant_that_cannot_be_parked_stays_swapped_and_its_neighbour_is_told() {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let (mut tenant, mut neighbour) = (holder(&vm), other_vm.tenant());
    // So little is shared through the driver's own IPC.
    tenant.ask("export 1");
    assert_eq!([neighbour.ask("take 32"), neighbour.ask("take 30")], [OUT_OF_MEMORY, 0]);
    host.expect_logged("cannot checkpoint a process");
    assert_eq!(host.on_card("a"), 2 * MIB);
    expect_figures(&host, "a", (Swapped, 28 << 20, 26 << 20));
    assert_eq!([tenant.ask("check"), tenant.ask("count")], [0, 1]);
}

#[test]
fn a_tenant_is_not_parked_while_it_has_a_jpeg_decoder() {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let (mut tenant, mut neighbour) = (holder(&vm), other_vm.tenant());
    assert_eq!([tenant.ask("decoder"), neighbour.ask("take 32")], [0, OUT_OF_MEMORY]);
    host.expect_logged("hardware decoder");
    assert_eq!([tenant.ask("check"), tenant.ask("decoder")], [0, 0]);
    eventually(|| neighbour.ask("take 32") == 0);
    assert_eq!(host.on_card("a"), 0);
}

#[test]
fn a_tenant_stays_on_the_card_if_the_host_has_no_memory_for_it() {
    // The simulated card's memory costs nothing until it is touched.
    let host = Host::new();
    let run = |mebibytes: usize| {
        let mut run = host
            .0
            .run(mebibytes * MIB, &crate::tenant::command_line().each_ref().map(String::as_str));
        let huge = (1_u64 << 42).to_string();
        run.envs([("TEST_SWAPPABLE", "1"), ("CUDA_SIMULATED_MEMORY_BYTES", &huge)]);
        Tenant::spawn(
            run.stderr(std::fs::File::create(host.path(&format!("{mebibytes}.said"))).unwrap()),
        )
        .started()
    };
    let (mut tenant, mut neighbour) = (run(3 << 20), run(2 << 20));
    assert_eq!([tenant.ask("take 3000000"), tenant.ask("fill 16")], [0, 0]);
    assert_eq!([neighbour.ask("take 2000000"), tenant.ask("check")], [OUT_OF_MEMORY, 0]);
    let said = || std::fs::read_to_string(host.path("3145728.said")).unwrap();
    eventually(|| {
        said().contains("it stays on the card, in part or whole: the host cannot give 3000")
    });
}

#[test]
fn an_endless_kernel_keeps_a_neighbour_off_the_card_only_for_a_while() {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let mut tenant = holder(&vm);
    tenant.ask("endless");
    holder(&other_vm).ask("check");
    assert_eq!(tenant.ask("wait"), UNAVAILABLE);
    host.expect_logged("of a on 0000:3b:00.0: it did not leave the card in time");
}

/// Has each call of a swap out, a parking and a swap in go wrong in turn.
fn sabotage_every_call(sabotage: Sabotage) {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let mut neighbour = other_vm.tenant();
    for calls in 0.. {
        let (mut tenant, mut sibling) = (vm.tenant(), vm.tenant());
        tenant.ask("fill 2");
        tenant.ask("export 2");
        sibling.ask("import");
        assert_eq!(sibling.ask("count"), 1);
        tenant.ask(&format!("sabotage {}", sabotage.after(calls)));
        if neighbour.ask("take 32") == 0 {
            neighbour.ask("give");
        }
        // A wake that fails can be tried again.
        let status = [tenant.ask("wait"), tenant.ask("wait")];
        assert!(sibling.ask("wait") == 0 && sibling.ask("count") == 2, "call {calls}");
        match sabotage {
            Sabotage::Die if status == [UNAVAILABLE; 2] => {}
            _ => {
                assert_eq!(
                    [status[1], tenant.ask("check"), tenant.ask("count")],
                    [0, 0, 3],
                    "call {calls}"
                );
                if tenant.ask("sabotage 300000") == 0 {
                    assert!(calls > 30, "a swap has more calls than {calls}");
                    break;
                }
            }
        }
        drop((tenant, sibling));
        eventually(|| host.figures("a").memory_bytes == 0);
    }
    neighbour.has_room(ROOM);
}

#[test]
fn nothing_is_lost_whichever_call_of_a_swap_fails() {
    sabotage_every_call(Sabotage::Fail);
}

#[test]
fn a_worker_that_dies_at_any_call_of_a_swap_harms_no_other_process() {
    sabotage_every_call(Sabotage::Die);
}

#[test]
fn tenants_go_on_swapping_through_deaths_of_the_supervisor() {
    let (host, vms) = crowded::<2>(ROOM);
    let mut tenants = vms.each_ref().map(holder);
    let is_over = AtomicBool::new(false);
    thread::scope(|threads| {
        let dawdle = format!("sabotage {}", Sabotage::Dawdle.after(0));
        tenants.iter_mut().for_each(|tenant| _ = tenant.ask(&dawdle));
        let swapping = threads.spawn(|| {
            while !is_over.load(Ordering::SeqCst) {
                tenants.iter_mut().for_each(|tenant| _ = tenant.ask("check"));
            }
        });
        for id in ["a", "b"].repeat(4) {
            // Part of its memory has moved.
            eventually(|| {
                swapping.is_finished() || (2 * MIB..27 * MIB).contains(&host.on_card(id))
            });
            kill_the_supervisor(&host);
            let wakes = host.figures(id).wakes.count;
            eventually(|| swapping.is_finished() || host.figures(id).wakes.count > wakes + 1);
        }
        is_over.store(true, Ordering::SeqCst);
    });
    assert_eq!([tenants[0].ask("free"), tenants[0].ask("take 4")], [5, 0]);
}

#[test]
fn a_broker_that_dies_in_mid_swap_takes_only_its_own_programs_with_it() {
    let (host, [vm, other_vm]) = crowded(ROOM);
    let mut neighbour = holder(&other_vm);
    let mut victim = holder(&vm);
    victim.ask(&format!("sabotage {}", Sabotage::Dawdle.after(0)));
    neighbour.tell("check");
    eventually(|| host.on_card("a") < 27 * MIB);
    kill(host.broker("a"));
    assert_eq!(neighbour.answer(), Some(0));
    eventually(|| victim.ask("wait") == UNAVAILABLE);
    host.boot("a").tenant().has_room(ROOM);
    neighbour.ask("check");
}
