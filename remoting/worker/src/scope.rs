//! One request, from the guest's words to the driver's and back.
#![allow(unsafe_code)]

use std::sync::Arc;

use remoting_cuda::calls::Call;
use remoting_cuda::param::{Flow, Kind, Layout, MOST, Param, Slot};
use remoting_cuda::wire::Header;
use remoting_cuda::{Request, Status};
use remoting_transport::address::low;

use crate::Worker;
use crate::driver::{Driver, Raw, Word};
use crate::handlers::{self, SharedEvent};
use crate::handles::{Id, Owners, constant};
use crate::holds::Holds;
use crate::rules::{self, Admission, field, set_field};
use crate::teardown::Teardown;

/// The context that is current on this thread, as of a number of destructions.
#[derive(Default, PartialEq, Eq)]
pub struct Current {
    context: Id,
    generation: u64,
}

pub struct Outcome {
    pub result: Result<(), Status>,
    /// The row, if the request got far enough to have outputs.
    pub ran: Option<&'static Call>,
}

/// A request whose handles are the driver's, and whose addresses are the guest's to use. All of
/// them stay so for as long as the scope lives.
pub struct Scope<'a> {
    pub worker: &'static Worker,
    pub driver: Driver,
    pub call: &'static Call,
    pub request: &'a mut Request,
    /// The guest's current context.
    pub context: Id,
    /// The graph, node, code, array and decoder that the request named first, which own what it returns.
    pub graph: Id,
    pub node: Id,
    pub code: Id,
    array: Id,
    decoder: Id,
    /// The event that the request named, if processes share it.
    pub shared_event: Option<Arc<SharedEvent>>,
    /// The arguments as the guest gave them, and as they were admitted. Handlers change neither.
    given: [u64; MOST],
    words: [u64; MOST],
    holds: Holds,
    released: Option<(Id, Option<Teardown>)>,
    concluded: bool,
}

pub fn serve(
    worker: &'static Worker,
    current: &mut Current,
    header: &Header,
    request: &mut Request,
) -> Outcome {
    let mut ran = None;
    let mut attempt = || {
        let route = worker.handlers.route(header.op)?;
        request.decode(route.call)?;
        if route.needs_card {
            worker.door.enter()?;
            current.enter(worker, header.context)?;
        }
        if !route.outlives_faults {
            worker.faults.check(header.context)?;
        }
        let per_thread = header.flags & Header::PER_THREAD != 0;
        let mut scope = Scope {
            worker,
            driver: worker.driver.per_thread(per_thread),
            call: route.call,
            given: *request.words(),
            words: *request.words(),
            request,
            context: header.context,
            graph: 0,
            node: 0,
            code: 0,
            array: 0,
            decoder: 0,
            shared_event: None,
            holds: Holds::default(),
            released: None,
            concluded: false,
        };
        scope.admit()?;
        ran = Some(route.call);
        let result = handlers::with_room(&mut scope, |scope| {
            handlers::within_quota(scope, |scope| {
                worker.pace.serve(route.role, per_thread, scope, |scope| route.serve(scope))
            })
        });
        scope.conclude(result)
    };
    let result = attempt();
    worker.door.leave();
    Outcome { result, ran }
}

impl Current {
    fn enter(&mut self, worker: &Worker, context: Id) -> Result<(), Status> {
        let wanted = Self { context, generation: worker.faults.generation() };
        if *self != wanted {
            // With none current, the driver itself refuses the calls that need one.
            let mut holds = Holds::default();
            let raw = worker.handles.read().hold(Kind::Context, context, &mut holds);
            drive!(worker.driver, cuCtxSetCurrent(raw.unwrap_or(Raw::NULL)))?;
            if raw.is_ok() {
                *self = wanted;
            } else {
                // It may only be closed for a teardown that fails, so the next request looks again.
                *self = Self { context: 0, ..wanted };
            }
        }
        Ok(())
    }
}

impl Scope<'_> {
    /// An argument as the driver takes it.
    pub fn word(&self, slot: Slot) -> u64 {
        self.words[slot.0]
    }

    pub fn number(&self, slot: Slot) -> u32 {
        low(self.word(slot))
    }

    /// A handle as the driver takes it. Null for an argument that is no handle.
    pub fn handle(&self, slot: Slot) -> Raw {
        match self.call.params[slot.0] {
            // SAFETY: `admit` took it from the table of handles.
            Param::Handle(_) | Param::Gone(_) => unsafe { Raw::new(self.word(slot)) },
            _ => Raw::NULL,
        }
    }

    /// A handle as the guest gave it.
    pub fn id(&self, slot: Slot) -> Id {
        self.given[slot.0]
    }

    /// Calls the driver's function of the same name.
    pub fn forward(&mut self) -> Result<(), Status> {
        if self.call.params.iter().any(|param| matches!(param, Param::Opaque)) {
            return Err(Status::NOT_SUPPORTED);
        }
        // SAFETY: `decode` and `admit` have checked every argument against the call's row.
        unsafe { self.driver.call_op(self.call.op, &self.words) }
    }

    /// As [`Self::forward`], for a call that makes or finds an object. Returns the driver's handle.
    pub fn forward_for(&mut self, output: Slot) -> Result<Raw, Status> {
        self.forward()?;
        match self.call.params[output.0] {
            Param::Pointer { flow: Flow::New | Flow::Out, layout, .. }
                if !self.concluded && !layout.returned.is_empty() =>
            {
                // SAFETY: the driver has just written it.
                Ok(unsafe { Raw::new(self.request.read(output)?) })
            }
            _ => Err(Status::UNKNOWN),
        }
    }

    fn admit(&mut self) -> Result<(), Status> {
        let (worker, mut doomed) = (self.worker, None);
        for (index, param) in self.call.params.iter().enumerate() {
            let (slot, word) = (Slot(index), self.given[index]);
            match *param {
                Param::Handle(kind) if constant(kind, word).is_none() => {
                    self.words[index] = self.resolve(kind, word)?.passed();
                }
                Param::Gone(kind) => doomed = Some((slot, kind)),
                Param::Memory(span) => {
                    worker.hold_range(word, span.bytes(&self.given), &mut self.holds)?;
                }
                Param::Pointer { flow: Flow::In | Flow::Both, layout, .. }
                    if !layout.is_plain() =>
                {
                    for bytes in self.request.bytes_mut(slot).chunks_exact_mut(layout.size()) {
                        Admission { worker, holds: &mut self.holds, bytes }.admit(layout)?;
                    }
                }
                _ => {}
            }
        }
        if let Some((slot, kind)) = doomed {
            let id = self.id(slot);
            let (raw, is_last) = worker.handles.write().release(kind, id)?;
            self.words[slot.0] = raw.passed();
            self.released = Some((id, is_last.then(|| worker.begin_teardown(kind, id))));
        }
        Ok(())
    }

    fn resolve(&mut self, kind: Kind, id: Id) -> Result<Raw, Status> {
        let handles = self.worker.handles.read();
        let entry = handles.get(kind, id)?;
        self.holds.add(&entry.users);
        let first = |known: &mut Id, id: Id| *known = if *known == 0 { id } else { *known };
        match entry.kind {
            Kind::Graph => first(&mut self.graph, id),
            Kind::Node => first(&mut self.node, id),
            Kind::Module | Kind::Library | Kind::Kernel => first(&mut self.code, id),
            Kind::Function => first(&mut self.code, entry.owners.parent),
            Kind::Array | Kind::Mipmap => first(&mut self.array, id),
            Kind::Decoder => first(&mut self.decoder, id),
            Kind::Event if entry.attachment.is_some() => self.shared_event = handles.attachment(id),
            _ => {}
        }
        Ok(entry.raw)
    }

    /// Turns the driver's outputs into the guest's. A handler that needs the new ids calls it early.
    pub fn conclude(&mut self, result: Result<(), Status>) -> Result<(), Status> {
        if std::mem::replace(&mut self.concluded, true) {
            return result;
        }
        if let Some((id, teardown)) = self.released.take() {
            if let Some(teardown) = teardown {
                teardown.finish(result.is_ok());
            }
            if result.is_ok() {
                let entries = self.worker.handles.write().collect(id);
                drop(entries);
            } else {
                self.worker.handles.write().retain(id);
            }
        }
        for (index, param) in self.call.params.iter().enumerate() {
            if let Param::Pointer { flow, layout, .. } = *param
                && !layout.is_plain()
                && (flow == Flow::Both || flow != Flow::In && result.is_ok())
            {
                self.publish_all(Slot(index), layout, flow == Flow::New);
            }
        }
        result
    }

    pub fn is_concluded(&self) -> bool {
        self.concluded
    }

    /// Ends a call whose one output is an id that the handler has entered itself.
    pub fn answer_with(&mut self, slot: Slot, id: Id) -> Result<(), Status> {
        self.concluded = true;
        self.request.write(slot, id)
    }

    fn publish_all(&mut self, slot: Slot, layout: &Layout, is_new: bool) {
        for start in (0..self.request.bytes(slot).len()).step_by(layout.size()) {
            for &(offset, kind) in layout.returned {
                // SAFETY: the field was zero or admitted before the call, and the driver's since.
                let raw = unsafe { Raw::new(field(self.request.bytes(slot), start + offset)) };
                let id = if is_new { self.add(kind, raw) } else { self.publish(kind, raw) };
                set_field(self.request.bytes_mut(slot), start + offset, id);
            }
            let element = &mut self.request.bytes_mut(slot)[start..start + layout.size()];
            rules::conceal(self.worker, layout, element);
        }
    }

    /// The id of an object that the guest may or may not have seen before.
    pub fn publish(&mut self, kind: Kind, raw: Raw) -> Id {
        let owners = self.owners(kind, false);
        let mut handles = self.worker.handles.write();
        handles.id(kind, raw.passed()).unwrap_or_else(|| match kind {
            // Only the guest makes these, so one that it does not know has been destroyed.
            Kind::Event | Kind::Stream | Kind::Library => 0,
            _ => handles.add(kind, raw, owners),
        })
    }

    /// Enters an object that the driver has just made.
    pub fn add(&mut self, kind: Kind, raw: Raw) -> Id {
        let owners = self.owners(kind, true);
        let id = self.worker.handles.write().add(kind, raw, owners);
        if kind == Kind::Node {
            self.node = id;
        }
        id
    }

    fn owners(&self, kind: Kind, is_new: bool) -> Owners {
        let handles = self.worker.handles.read();
        let parent = match kind {
            Kind::Node if self.graph != 0 => self.graph,
            Kind::Node => handles.get(Kind::Node, self.node).map_or(0, |it| it.owners.parent),
            Kind::Graph if !is_new => self.node,
            Kind::Array if !is_new => self.array,
            Kind::Module | Kind::Function | Kind::Kernel => self.code,
            Kind::TextureReference | Kind::SurfaceReference => self.code,
            Kind::Bitstream | Kind::DecoderSurface | Kind::Fence => self.decoder,
            _ => 0,
        };
        let context = match kind {
            Kind::Function if handles.get(Kind::Module, parent).is_ok() => 0,
            Kind::Array if !is_new => 0,
            Kind::Function | Kind::Module | Kind::Stream | Kind::Event => self.context,
            Kind::Array | Kind::Mipmap | Kind::Decoder => self.context,
            _ => 0,
        };
        Owners { parent, context }
    }
}
