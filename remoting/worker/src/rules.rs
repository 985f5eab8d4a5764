//! What the worker checks and rewrites inside the structures that calls point to.

use std::mem::offset_of;

use remoting_cuda::Status;
use remoting_cuda::constants::{
    allocation_type, handle_type, location, memory_operation, memory_type, resource_type,
};
use remoting_cuda::jpeg::{Limits, Picture};
use remoting_cuda::param::{self, Kind, Layout, Rule};
use remoting_cuda::structs::{
    AllocationProperties, Copy3d, CopyEnd, LaunchAttribute, Location, MemoryOperation, Memset,
    Resource,
};
use zerocopy::FromBytes;

use crate::Worker;
use crate::driver::Word;
use crate::holds::Holds;

type Done = Result<(), Status>;

const SOURCE: usize = offset_of!(Copy3d, source);
const TARGET: usize = offset_of!(Copy3d, target);

pub fn field(bytes: &[u8], offset: usize) -> u64 {
    u64::read_from_prefix(&bytes[offset..]).map_or(0, |(word, _)| word)
}

pub fn set_field(bytes: &mut [u8], offset: usize, word: u64) {
    bytes[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
}

fn read<T: FromBytes>(bytes: &[u8]) -> Result<T, Status> {
    T::read_from_prefix(bytes).map(|(value, _)| value).map_err(|_| Status::INVALID_VALUE)
}

/// One of the guest's structures, on its way to the driver.
pub struct Admission<'a> {
    pub worker: &'static Worker,
    pub holds: &'a mut Holds,
    pub bytes: &'a mut [u8],
}

impl Admission<'_> {
    pub fn admit(mut self, layout: &Layout) -> Done {
        let outputs = layout.returned.iter().filter(|handle| !layout.given.contains(handle));
        for offset in outputs.map(|&(offset, _)| offset).chain(layout.cleared.iter().copied()) {
            set_field(self.bytes, offset, 0);
        }
        for &(offset, kind) in layout.given {
            self.translate(offset, kind)?;
        }
        match layout.rule {
            Rule::None => Ok(()),
            Rule::Copy3d => self.copy_end(SOURCE).and_then(|()| self.copy_end(TARGET)),
            Rule::CopyTarget => self.copy_end(TARGET),
            Rule::Memset => {
                let fill: Memset = read(self.bytes)?;
                let width = fill.width.checked_mul(fill.element_bytes.into());
                let reach = width.and_then(|width| param::rows(fill.pitch, width, fill.height));
                self.worker.hold_range(fill.target, reach, self.holds)
            }
            Rule::MemoryOperation => self.memory_operation(),
            Rule::Resource => match resource_handle(read(self.bytes)?)? {
                Some(kind) => self.translate(offset_of!(Resource, target), kind),
                // Only the GPU follows an address here.
                None => Ok(()),
            },
            Rule::LaunchAttribute => {
                let attribute: LaunchAttribute = read(self.bytes)?;
                attribute.value_bytes().ok_or(Status::NOT_SUPPORTED)?;
                let event = offset_of!(LaunchAttribute, value);
                if attribute.has_event() { self.translate(event, Kind::Event) } else { Ok(()) }
            }
            Rule::Callback => {
                let (function, data) = (field(self.bytes, 0), field(self.bytes, 8));
                let (function, data) =
                    self.worker.callbacks.lasting(self.worker, function, data)?;
                set_field(self.bytes, 0, function);
                set_field(self.bytes, 8, data);
                Ok(())
            }
            Rule::Picture => read::<Picture>(self.bytes)?.check(),
            Rule::JpegLimits => read::<Limits>(self.bytes)?.check(),
            Rule::OnDevice => on_device(read(self.bytes)?),
            Rule::DeviceAllocation => {
                let properties: AllocationProperties = read(self.bytes)?;
                if properties.kind == allocation_type::MANAGED
                    || properties.handle_types & !handle_type::POSIX_FILE_DESCRIPTOR != 0
                {
                    return Err(Status::NOT_SUPPORTED);
                }
                on_device(properties.location)
            }
        }
    }

    fn translate(&mut self, offset: usize, kind: Kind) -> Done {
        let raw = self.worker.handles.read().hold(kind, field(self.bytes, offset), self.holds)?;
        set_field(self.bytes, offset, raw.passed());
        Ok(())
    }

    fn copy_end(&mut self, at: usize) -> Done {
        let (copy, end): (Copy3d, CopyEnd) = (read(self.bytes)?, read(&self.bytes[at..])?);
        let array = at + offset_of!(CopyEnd, array);
        if end.memory_type == memory_type::ARRAY {
            return self.translate(array, Kind::Array);
        }
        set_field(self.bytes, array, 0);
        let (start, bytes) = end.span(&copy).ok_or(Status::INVALID_VALUE)?;
        self.worker.hold_range(start, Some(bytes), self.holds)
    }

    fn memory_operation(&mut self) -> Done {
        use memory_operation::*;
        let operation: MemoryOperation = read(self.bytes)?;
        let bytes = match operation.kind {
            WAIT_VALUE_32 | WRITE_VALUE_32 => 4,
            WAIT_VALUE_64 | WRITE_VALUE_64 => 8,
            FLUSH_REMOTE_WRITES | BARRIER => return Ok(()),
            _ => return Err(Status::INVALID_VALUE),
        };
        self.worker.hold_range(operation.address, Some(bytes), self.holds)
    }
}

fn resource_handle(resource: Resource) -> Result<Option<Kind>, Status> {
    match resource.kind {
        resource_type::ARRAY => Ok(Some(Kind::Array)),
        resource_type::MIPMAPPED_ARRAY => Ok(Some(Kind::Mipmap)),
        resource_type::LINEAR | resource_type::PITCH2D => Ok(None),
        _ => Err(Status::INVALID_VALUE),
    }
}

fn on_device(place: Location) -> Done {
    match place.kind {
        location::DEVICE => Ok(()),
        location::INVALID => Err(Status::INVALID_VALUE),
        _ => Err(Status::NOT_SUPPORTED),
    }
}

/// Takes the worker's own addresses out of a structure that the driver filled.
pub fn conceal(worker: &Worker, layout: &Layout, bytes: &mut [u8]) {
    for &offset in layout.cleared {
        set_field(bytes, offset, 0);
    }
    let rename = |bytes: &mut [u8], offset, kind| {
        let id = worker.handles.read().id(kind, field(bytes, offset));
        set_field(bytes, offset, id.unwrap_or(0));
    };
    match layout.rule {
        Rule::Callback => {
            let (function, data) = worker.callbacks.original(field(bytes, 8));
            set_field(bytes, 0, function);
            set_field(bytes, 8, data);
        }
        Rule::Copy3d => {
            for end in [SOURCE, TARGET] {
                rename(bytes, end + offset_of!(CopyEnd, array), Kind::Array);
            }
        }
        Rule::Resource => {
            if let Ok(Some(kind)) = read(bytes).and_then(resource_handle) {
                rename(bytes, offset_of!(Resource, target), kind);
            }
        }
        _ => {}
    }
}
