//! The calls that take more than forwarding.

mod callbacks;
mod contexts;
mod copies;
mod early_context;
mod events;
mod flags;
mod graphs;
mod jit;
mod jpeg;
mod launches;
mod measured;
mod memory;
mod modules;
mod pointers;
mod room;
mod sharing;
mod swappable;
mod textures;

use foldhash::HashMap;
use remoting_cuda::Status;
use remoting_cuda::calls::{self, Call, Side};
use remoting_cuda::param::Param;

pub use callbacks::Callbacks;
pub use contexts::Faults;
pub use early_context::EarlyContext;
pub use events::{EventPages, SharedEvent};
pub use measured::within_quota;
pub use room::with_room;
pub use textures::Samplers;

use crate::pace::Role;
use crate::scope::Scope;

type Done = Result<(), Status>;
type Handler = fn(&mut Scope) -> Done;
type Table = &'static [(&'static Call, Handler)];

pub struct Route {
    pub call: &'static Call,
    handler: Handler,
    /// What serves it instead in a swappable vGPU.
    swappable: Option<swappable::Handler>,
    pub role: Role,
    /// False if the call never reaches the driver, and so is served while the vGPU is off the card.
    pub needs_card: bool,
    /// Whether the call still works in a context that has failed.
    pub outlives_faults: bool,
}

impl Route {
    #[inline]
    pub fn serve(&self, scope: &mut Scope) -> Done {
        if scope.shared_event.is_some() {
            return events::serve_shared_event(scope);
        }
        match self.swappable.and_then(|handler| Some((handler, scope.worker.swap.get()?))) {
            Some((handler, swap)) => handler(scope, swap),
            None => (self.handler)(scope),
        }
    }
}

pub struct Handlers(HashMap<u32, Route>);

impl Handlers {
    pub fn new() -> Self {
        let written: HashMap<u32, Handler> = [
            callbacks::TABLE,
            contexts::TABLE,
            copies::TABLE,
            events::TABLE,
            flags::TABLE,
            graphs::TABLE,
            jpeg::TABLE,
            launches::TABLE,
            memory::TABLE,
            modules::TABLE,
            measured::TABLE,
            pointers::TABLE,
            sharing::TABLE,
            textures::TABLE,
        ]
        .into_iter()
        .flatten()
        .map(|&(call, handler)| (call.op, handler))
        .collect();
        let swappable: HashMap<_, _> =
            swappable::TABLES.into_iter().flatten().map(|&(call, it)| (call.op, it)).collect();
        let routes = calls::all().filter_map(|call| {
            let forward: Handler = |scope| scope.forward();
            let handler = written.get(&call.op).copied().or(can_forward(call).then_some(forward))?;
            Some((
                call.op,
                Route {
                    call,
                    handler,
                    swappable: swappable.get(&call.op).copied(),
                    role: Role::of(call),
                    needs_card: ![calls::Printed.op, calls::EndThread.op].contains(&call.op),
                    outlives_faults: outlives_faults(call),
                },
            ))
        });
        Self(routes.collect())
    }

    pub fn route(&self, op: u32) -> Result<&Route, Status> {
        self.0.get(&op).ok_or(Status::NOT_SUPPORTED)
    }
}

fn can_forward(call: &Call) -> bool {
    matches!(call.side, Side::Forwarded | Side::Adapted)
        && !call.params.iter().any(|param| matches!(param, Param::Opaque))
}

fn outlives_faults(call: &Call) -> bool {
    use calls::*;
    let others =
        [&LaterAttribute, &cuCtxCreate_v2, &cuCtxDestroy_v2, &cuCtxGetDevice, &Printed, &EndThread];
    // Questions about the device need no context.
    call.symbol.starts_with("cuDevice") || others.iter().any(|other| other.op == call.op)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_rows_that_guests_send_have_a_route() {
        let handlers = Handlers::new();
        for call in calls::all() {
            assert_eq!(
                handlers.route(call.op).is_ok(),
                call.side != Side::Local,
                "{}",
                call.symbol
            );
        }
    }
}
