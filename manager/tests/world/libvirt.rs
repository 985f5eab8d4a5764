//! libvirt as a folder: `N.xml` is the definition of VM number N, and `N.live` what it runs with.
//! A `.json` file beside the folder, of its name, is the platform.

use std::{fs, path::PathBuf};

use policies::Platform;
use vmm::{Defined, Domain, Libvirt, LibvirtError, Summary};

use super::Gate;

#[derive(Clone)]
pub struct Files {
    folder: PathBuf,
    gate: Gate,
}

impl Files {
    pub fn new(folder: PathBuf, gate: Gate) -> Self {
        fs::create_dir(&folder).unwrap();
        Self { folder, gate }
    }

    fn file(&self, vm: u32, kind: &str) -> PathBuf {
        self.folder.join(format!("{vm}.{kind}"))
    }

    /// In one step, since libvirt never shows another thread half a definition.
    fn replace(&self, file: PathBuf, xml: &str) {
        let new = tempfile::NamedTempFile::new_in(self.folder.parent().unwrap()).unwrap();
        fs::write(&new, xml).unwrap();
        new.persist(file).unwrap();
    }

    pub fn put(&self, vm: u32, xml: &str) {
        self.replace(self.file(vm, "xml"), xml);
    }

    pub fn undefine(&self, vm: u32) {
        fs::remove_file(self.file(vm, "xml")).unwrap();
    }

    pub fn xml(&self, vm: u32) -> String {
        fs::read_to_string(self.file(vm, "xml")).unwrap()
    }

    pub fn live(&self, vm: u32) -> Option<String> {
        fs::read_to_string(self.file(vm, "live")).ok()
    }

    pub fn set_live(&self, vm: u32, xml: Option<&str>) {
        let file = self.file(vm, "live");
        match xml {
            Some(xml) => self.replace(file, xml),
            None => fs::remove_file(file).unwrap(),
        }
    }

    pub fn numbers(&self) -> Vec<u32> {
        let stem = |entry: fs::DirEntry| {
            entry.path().file_stem().unwrap().to_str().unwrap().parse().unwrap()
        };
        let mut numbers: Vec<u32> =
            fs::read_dir(&self.folder).unwrap().map(Result::unwrap).map(stem).collect();
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    pub fn running(&self) -> Vec<u32> {
        self.numbers().into_iter().filter(|&vm| self.live(vm).is_some()).collect()
    }

    fn defined(&self, vm: u32) -> Defined {
        let (stored, live) = (fs::read_to_string(self.file(vm, "xml")).ok(), self.live(vm));
        let (persistent, running) = (stored.is_some(), live.is_some());
        Defined { domain: Domain::parse(stored.or(live).unwrap()).unwrap(), running, persistent }
    }

    fn step(&self, action: &str) -> Result<(), LibvirtError> {
        let failed = |kind: std::io::ErrorKind| LibvirtError::Failed {
            action: action.into(),
            message: kind.to_string(),
        };
        (self.gate)(&format!("libvirt: {action}")).map_err(failed)
    }
}

impl Libvirt for Files {
    fn definition(&self, vm: &str) -> Result<Option<Defined>, LibvirtError> {
        self.step("read")?;
        let mut all = self.numbers().into_iter().map(|number| self.defined(number));
        Ok(all.find(|it| it.domain.name() == vm || it.domain.uuid().to_string() == vm))
    }

    fn define(&self, domain: &Domain) -> Result<(), LibvirtError> {
        self.step("define")?;
        self.put(domain.uuid().to_string()[24..].parse().unwrap(), domain.text());
        // The daemon may have done it although its answer is lost.
        self.step("answer")
    }

    fn domains(&self) -> Result<Vec<Summary>, LibvirtError> {
        self.step("list")?;
        let summary = |vm| {
            let Defined { domain, running, .. } = self.defined(vm);
            let live = self.live(vm).map(|xml| Domain::parse(xml).unwrap());
            let both = || [&domain].into_iter().chain(&live);
            let mut host_devices: Vec<_> = both().flat_map(Domain::host_devices).collect();
            let mut vgpu_ids: Vec<_> = both().flat_map(Domain::vgpu_ids).collect();
            host_devices.sort();
            host_devices.dedup();
            vgpu_ids.sort();
            vgpu_ids.dedup();
            Summary {
                name: domain.name().into(),
                uuid: domain.uuid(),
                running,
                host_devices,
                vgpu_ids,
            }
        };
        Ok(self.numbers().into_iter().map(summary).collect())
    }

    fn running(&self, uuid: uuid::Uuid) -> Result<Option<Domain>, LibvirtError> {
        self.step("read")?;
        let live = self.numbers().into_iter().filter_map(|vm| self.live(vm));
        Ok(live.map(|xml| Domain::parse(xml).unwrap()).find(|domain| domain.uuid() == uuid))
    }

    fn platform(&self, _: bool) -> Result<Platform, LibvirtError> {
        let set = fs::read(self.folder.with_extension("json")).ok();
        Ok(set.map_or_else(Platform::default, |json| serde_json::from_slice(&json).unwrap()))
    }
}
