//! The undocumented tables that NVIDIA's runtime and libraries get from `cuGetExportTable`.
//!
//! Each is an array of functions, most of them after a word that gives its size. Only the slots
//! that those libraries need are served, and all but the validity test with public calls.
//!
//! A library may ignore a refusal here and go on to a wrong result, as cuSOLVER does when cuBLAS
//! cannot name a stream. So each refusal is reported, unless it is known to change nothing.

use std::sync::{LazyLock, OnceLock};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use remoting_cuda::calls::{self, Call};
use remoting_cuda::structs::{DriverPlaces, RUNTIME_TABLE, VALIDITY_TABLE};
use remoting_cuda::wire::Arg;
use remoting_cuda::{Status, jpeg};
use remoting_transport::address::PRIMARY_CONTEXT;
use zerocopy::IntoBytes;

use crate::caller::Caller;
use crate::entry::{self, Address, Gate, UNSERVED_SLOTS};
use crate::foreign::{self, Function, Ptr};
use crate::{Done, report, session};

const STORAGE_TABLE: u128 = 0xc693336e_1121_df11_a8c3_68f355d89593;

macro_rules! slots {
    ($($slot:expr => $function:expr),* $(,)?) => {
        &[$(($slot, $crate::entry::Address($function as _))),*]
    };
}
pub(super) use slots;

pub type Slots = &'static [(usize, Address)];

/// Each table's id, its length in words, and the slots that are served.
static TABLES: &[(u128, usize, Slots)] = &[
    (
        RUNTIME_TABLE,
        13,
        slots![1 => load, 2 => primary_context, 6 => load, 7 => succeed, 8 => load_bare],
    ),
    (VALIDITY_TABLE, 3, slots![1 => test_validity]),
    (STORAGE_TABLE, 4, slots![0 => store, 1 => discard, 2 => fetch]),
    (
        0xa094798c_2e74_2e74_93f2_0800200c0a66,
        7,
        slots![2 => tool_flags::<1024>, 6 => tool_flags::<14>],
    ),
    (0x42d85a81_23f6_cb47_8298_f6e78a3aecdc, 3, slots![2 => current_context]),
    (0x263e8860_7cd2_6143_92f6_bbd5006dfa7e, 15, slots![2 => check_context, 3 => succeed]),
    (0xf8cff951_2146_8b4e_b9e2_fb469e7c0dd9, 3, slots![1 => succeed, 2 => succeed]),
    (
        0x21318c60_9714_3248_8ca6_41ff7324c8f2,
        93,
        slots![4 => context_id, 39 => stream_id, 51 => stream_token],
    ),
    (0x6e163fbe_b958_444d_835c_e182aff1991e, 99, slots![7 => each_function]),
    // cuBLASLt crashes without this table, and needs none of its slots.
    (0x1734dc26_800d_4745_8726_c0f1e7dd8bca, 17, slots![]),
    (jpeg::GUEST_TABLE, jpeg::slot::REFUSE + 1, super::jpeg::SLOTS),
];

/// The tables and slots that libraries ask for, and do without to the same result. Each is named
/// by the first four bytes of its id.
const HARMLESS: &[(u32, Option<usize>)] = &[(0x1734_dc26, Some(4)), (0xda91_51d3, None)];

fn refuse(id: u128, slot: Option<usize>) {
    let name = (id >> 96) as u32;
    let part = slot.map_or(String::new(), |slot| format!("slot {slot} of "));
    if HARMLESS.contains(&(name, slot)) {
        trace!("{part}the driver's table {name:08x} is not served, which is harmless");
    } else {
        report::unsupported(&format!("{part}the driver's undocumented table {name:08x}"));
    }
}

pub fn refuse_slot(table: usize, slot: usize) -> Done {
    refuse(TABLES[table].0, Some(slot));
    Err(Status::NOT_SUPPORTED)
}

fn build(id: u128) -> Option<Vec<u64>> {
    let index = TABLES.iter().position(|table| table.0 == id)?;
    let (_, words, served) = TABLES[index];
    let mut table: Vec<_> = UNSERVED_SLOTS[index][..words].iter().map(|slot| slot.word()).collect();
    table[0] = table.as_bytes().len() as u64;
    for &(slot, function) in served {
        table[slot] = function.word();
    }
    Some(table)
}

pub fn cuGetExportTable(caller: Caller, table: Ptr<u64>, id: Ptr<[u8; 16]>) -> Done {
    static BUILT: LazyLock<HashMap<u128, Vec<u64>>> = LazyLock::new(|| {
        TABLES.iter().filter_map(|table| Some((table.0, build(table.0)?))).collect()
    });
    static PLANTED: OnceLock<Result<DriverPlaces, Status>> = OnceLock::new();
    let planted = || *PLANTED.get_or_init(|| plant(caller));

    let id = u128::from_be_bytes(id.read()?);
    trace!("export table {id:032x} is asked for");
    table.write(0)?;
    let built = BUILT.get(&id).ok_or(Status::INVALID_VALUE).inspect_err(|_| refuse(id, None))?;
    table.write(match (id, built) {
        // With no GPU the runtime must still get as far as `cuInit`, to learn of that.
        (RUNTIME_TABLE, _) if session::card().is_some() => planted()?.runtime_table,
        (VALIDITY_TABLE, _) if session::card().is_some() => planted()?.validity_table,
        (_, built) => built.as_ptr().expose_provenance() as u64,
    })
}

/// The answer to the validity test depends on where these two tables and its function lie, so
/// they must lie here where the driver has them in the worker.
fn plant(caller: Caller) -> Result<DriverPlaces, Status> {
    let session = session::open()?;
    let mut places = DriverPlaces::default();
    caller.send(&calls::FindTables, &mut [Arg::to(&mut places)])?;
    let (runtime, mut validity) =
        build(RUNTIME_TABLE).zip(build(VALIDITY_TABLE)).ok_or(Status::UNKNOWN)?;
    let target = std::mem::replace(&mut validity[1], places.validity_function);
    // mov rax, target; jmp rax
    let jump = [&[0x48, 0xb8], target.as_bytes(), &[0xff, 0xe0]].concat();
    let pieces = [
        (places.runtime_table, runtime.as_bytes()),
        (places.validity_table, validity.as_bytes()),
        (places.validity_function, &jump),
    ];
    session.space.plant(&pieces).map_err(|error| {
        report::say(format_args!("cannot map the driver's tables: {error}"));
        Status::OPERATING_SYSTEM
    })?;
    Ok(places)
}

/// Runs a slot as if it were this call of the public API.
fn enter_as(call: &'static Call, body: &dyn Fn(Caller) -> Done) -> u32 {
    entry::enter(call, Gate::Open, false, &[], body)
}

extern "C" fn test_validity(version: u32, seconds: u64, proof: Ptr<[u8; 16]>) -> u32 {
    enter_as(&calls::TestValidity, &|caller| {
        let (process, thread) = (std::process::id(), foreign::thread_id());
        let mut args = [version.into(), seconds.into(), process.into(), thread.into(), proof.out()];
        caller.send(&calls::TestValidity, &mut args)
    })
}

/// The runtime asks as it starts, and retains the context only when it has work for it.
extern "C" fn primary_context(context: Ptr<u64>, device: u32) -> u32 {
    Status::code(if device == 0 {
        context.write(PRIMARY_CONTEXT)
    } else {
        Err(Status::INVALID_DEVICE)
    })
}

/// Before CUDA 12 the runtime loads a program's kernels this way.
extern "C" fn load(module: Ptr<u64>, image: Ptr<u8>) -> u32 {
    let words = [module.address, image.address];
    entry::enter(&calls::cuModuleLoadData, Gate::Initialised, false, &words, &|caller| {
        super::cuModuleLoadData(caller, module, image)
    })
}

extern "C" fn load_bare(image: Ptr<u8>, module: Ptr<u64>) -> u32 {
    load(module, image)
}

extern "C" fn current_context(context: Ptr<u64>) -> u32 {
    enter_as(&calls::cuCtxGetCurrent, &|caller| context.write(caller.context))
}

extern "C" fn context_id(context: u64, id: Ptr<u64>) -> u32 {
    enter_as(&calls::cuCtxGetId, &|caller| {
        caller.send(&calls::cuCtxGetId, &mut [context.into(), id.out()])
    })
}

/// cuBLAS keeps a workspace for each stream, and tells streams apart with this slot and the next.
/// Together they are `cuStreamGetId`.
extern "C" fn stream_token(context: u64, stream: u64, token: Ptr<u64>, per_thread: u8) -> u32 {
    enter_as(&calls::cuStreamGetId, &|mut caller| {
        caller.per_thread = per_thread != 0;
        let caller = if context == 0 { caller } else { caller.in_context(context) };
        caller.send(&calls::cuStreamGetId, &mut [stream.into(), token.out()])
    })
}

extern "C" fn stream_id(_context: u64, token: u64, id: Ptr<u64>) -> u32 {
    Status::code(id.write(token))
}

extern "C" fn check_context(_context: u64, verdict: Ptr<u32>) -> u32 {
    Status::code(verdict.write(0))
}

extern "C" fn succeed() -> u32 {
    0
}

/// Flags that a profiler would set, one for each function that it wants to hear of.
extern "C" fn tool_flags<const COUNT: usize>(flags: Ptr<u64>, count: Ptr<usize>) -> u32 {
    static ARRAYS: LazyLock<Mutex<HashMap<usize, Vec<u32>>>> = LazyLock::new(Mutex::default);
    let array = ARRAYS.lock().entry(COUNT).or_insert_with(|| vec![0; COUNT]).as_mut_ptr();
    Status::code(flags.write(array.expose_provenance() as u64).and(count.write(COUNT)))
}

/// Visits a module's functions, and returns how many it has. cuFFT finds its kernels this way.
extern "C" fn each_function(context: u64, module: u64, visit: Function, data: u64) -> u32 {
    let visited = std::cell::Cell::new(0);
    enter_as(&calls::cuModuleEnumerateFunctions, &|caller| {
        let caller = if context == 0 { caller } else { caller.in_context(context) };
        let mut count = 0_u32;
        caller.send(&calls::cuModuleGetFunctionCount, &mut [Arg::to(&mut count), module.into()])?;
        let mut functions = vec![0_u64; count as usize];
        let mut args = [Arg::to(functions.as_mut_slice()), count.into(), module.into()];
        caller.send(&calls::cuModuleEnumerateFunctions, &mut args)?;
        for function in functions {
            caller.send(&calls::cuFuncLoad, &mut [function.into()])?;
            visit.call([data, function, module]);
            visited.set(visited.get() + 1);
        }
        Ok(())
    });
    visited.get()
}

/// A value and its destructor, by context and key.
type Storage = HashMap<(u64, u64), (u64, Function)>;

/// What libraries keep for their contexts.
static STORAGE: LazyLock<RwLock<Storage>> = LazyLock::new(RwLock::default);

fn with_storage(context: u64, body: impl FnOnce(u64) -> Done) -> u32 {
    entry::guard(|| {
        session::check_alive()?;
        let is_current = context == 0 || context == u64::MAX;
        match if is_current { crate::thread::with(|thread| thread.context.get()) } else { context }
        {
            0 => Err(Status::INVALID_CONTEXT),
            context => body(context),
        }
    })
}

extern "C" fn store(context: u64, key: u64, value: u64, destructor: Function) -> u32 {
    with_storage(context, |context| {
        STORAGE.write().insert((context, key), (value, destructor));
        Ok(())
    })
}

extern "C" fn discard(context: u64, key: u64) -> u32 {
    with_storage(context, |context| {
        STORAGE.write().remove(&(context, key)).map(drop).ok_or(Status::INVALID_HANDLE)
    })
}

extern "C" fn fetch(value: Ptr<u64>, context: u64, key: u64) -> u32 {
    with_storage(context, |context| {
        value.write(STORAGE.read().get(&(context, key)).ok_or(Status::INVALID_HANDLE)?.0)
    })
}

pub fn clear_storage(context: u64) {
    let gone: Vec<_> = STORAGE.write().extract_if(|&(owner, _), _| owner == context).collect();
    for ((_, key), (value, destructor)) in gone {
        destructor.call([context, key, value]);
    }
}
