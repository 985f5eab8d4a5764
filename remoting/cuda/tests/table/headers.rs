//! The call table against NVIDIA's headers, by way of the C++ compiler.
//!
//! The headers are not ours to keep. `make test-remoting` fetches them, and names their directory
//! in `CUDA_INCLUDE`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use remoting_cuda::calls::{self, Call, Side, base_name};
use remoting_cuda::param::{Count, Flow, Kind, Param};
use remoting_cuda::{Status, constants, structs};

/// Declared in a header that NVIDIA ships separately.
const ELSEWHERE: [&str; 2] = ["cuProfilerStart", "cuProfilerStop"];

fn include_directory() -> Option<PathBuf> {
    let directory = env::var_os("CUDA_INCLUDE").map(PathBuf::from);
    if directory.is_none() {
        fixtures::skipped("CUDA_INCLUDE is not set; `make test-remoting` sets it");
    }
    directory
}

fn public_calls() -> impl Iterator<Item = &'static Call> {
    calls::all().filter(|call| call.side != Side::Internal && !ELSEWHERE.contains(&call.symbol))
}

fn c_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Context => "CUcontext",
        Kind::Module => "CUmodule",
        Kind::Library => "CUlibrary",
        Kind::Function => "CUfunction",
        Kind::Kernel => "CUkernel",
        Kind::Linker => "CUlinkState",
        Kind::Stream => "CUstream",
        Kind::Event => "CUevent",
        Kind::Pool => "CUmemoryPool",
        Kind::Allocation => "CUmemGenericAllocationHandle",
        Kind::Graph => "CUgraph",
        Kind::Node => "CUgraphNode",
        Kind::Executable => "CUgraphExec",
        Kind::UserObject => "CUuserObject",
        Kind::Array => "CUarray",
        Kind::Mipmap => "CUmipmappedArray",
        Kind::TextureReference => "CUtexref",
        Kind::SurfaceReference => "CUsurfref",
        Kind::Decoder | Kind::Bitstream | Kind::DecoderSurface | Kind::Fence => {
            unreachable!("no header declares {kind:?}")
        }
    }
}

/// What must be true of `@`, the type that the header gives this argument.
fn condition(param: &Param) -> String {
    match *param {
        Param::Number(bytes) => format!("number<@> && sizeof(@) == {bytes}"),
        Param::OneOf(_) => "number<@> && sizeof(@) == 4".into(),
        Param::Handle(kind) | Param::Gone(kind) => format!("is_same_v<@, {}>", c_type(kind)),
        Param::Address | Param::Memory(_) => {
            "is_same_v<@, CUdeviceptr> || is_void_v<Target<@>>".into()
        }
        Param::Opaque => "is_pointer_v<@>".into(),
        Param::IpcHandle => "is_class_v<@> && sizeof(@) == 64".into(),
        Param::Text => "is_same_v<@, const char *>".into(),
        Param::Pointer { flow, layout, count } => {
            let writable =
                if flow == Flow::In { "" } else { " && !is_const_v<remove_pointer_t<@>>" };
            let target = match (layout.given, layout.bytes, count) {
                ([(0, kind)], 8, _) => {
                    format!(
                        "is_same_v<Target<@>, {}> || is_same_v<Target<@>, CUgreenCtx>",
                        c_type(*kind)
                    )
                }
                (_, 1, Count::Computed(..)) => "is_void_v<Target<@>>".into(),
                (_, bytes, _) => format!("holds<Target<@>, {bytes}>"),
            };
            format!("is_pointer_v<@>{writable} && ({target})")
        }
        Param::Payload | Param::Answer => "false".into(),
    }
}

#[test]
fn every_row_matches_its_declaration() {
    let Some(include) = include_directory() else { return };
    let mut source = include_str!("headers.hpp").to_owned();
    for call in public_calls() {
        let (symbol, count) = (call.symbol, call.params.len());
        let by_version = format!("PFN_{}_v{}", base_name(symbol), call.since);
        let twin = call.per_thread_suffix.map(|suffix| format!("decltype(&{symbol}_{suffix})"));
        for function in [format!("decltype(&{symbol})"), by_version].iter().chain(&twin) {
            writeln!(source, "static_assert(arity<{function}> == {count}, \"{function}\");")
                .unwrap();
            for (index, param) in call.params.iter().enumerate() {
                let condition =
                    condition(param).replace('@', &format!("Argument<{function}, {index}>"));
                writeln!(source, "static_assert({condition}, \"{function}, argument {index}\");")
                    .unwrap();
            }
        }
    }
    compile(&include, &source);
}

#[test]
fn every_constant_and_offset_has_the_value_that_nvidia_gives_it() {
    let Some(include) = include_directory() else { return };
    let statuses = Status::IN_C.iter().map(|(name, code)| format!("CUDA_ERROR_{name} == {code}"));
    let mut claims: Vec<_> = statuses.collect();
    claims.extend(constants::IN_C.iter().map(|(name, value)| format!("{name} == {value}")));
    for structs::InC { name, relation, bytes, offsets } in structs::IN_C {
        claims.extend((!name.is_empty()).then(|| format!("{bytes} {relation} sizeof({name})")));
        claims
            .extend(offsets.iter().map(|(field, at)| format!("offsetof({name}, {field}) == {at}")));
    }
    let assertions = claims.iter().map(|claim| format!("static_assert({claim}, \"{claim}\");\n"));
    compile(&include, &(include_str!("headers.hpp").to_owned() + &assertions.collect::<String>()));
}

fn compile(include: &Path, source: &str) {
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    let options = ["-std=c++17", "-fsyntax-only", "-w", "-fno-diagnostics-show-caret", "-I"];
    let compiled =
        Command::new("c++").args(options).arg(include).arg(file.path()).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}

/// A missing form would be answered with the one before it, whose signature differs.
#[test]
fn every_function_is_listed_and_every_later_form_of_a_served_one_is_served() {
    let Some(include) = include_directory() else { return };
    let header = fs::read_to_string(include.join("cudaTypedefs.h")).unwrap();
    let mut forms: BTreeMap<&str, (BTreeSet<u32>, bool)> = BTreeMap::new();
    for declared in header.split("*PFN_").skip(1).filter_map(|rest| rest.split(')').next()) {
        let (name, version) = declared.split_once("_v").unwrap();
        let (versions, has_twin) = forms.entry(name).or_default();
        match version.parse() {
            Ok(version) => drop(versions.insert(version)),
            Err(_) => *has_twin = true,
        }
    }
    assert!(forms.len() > 400);
    for (name, (versions, has_twin)) in forms {
        let rows: Vec<_> = public_calls().filter(|call| base_name(call.symbol) == name).collect();
        let Some(oldest) = rows.iter().map(|call| call.since).min() else {
            assert!(
                calls::unserved().any(|symbol| base_name(symbol) == name),
                "{name} is not listed"
            );
            continue;
        };
        let served: BTreeSet<_> = rows.iter().map(|call| call.since).collect();
        assert_eq!(served, versions.range(oldest..).copied().collect(), "{name}");
        assert!(rows.iter().all(|call| call.per_thread_suffix.is_some() == has_twin), "{name}");
    }
}
