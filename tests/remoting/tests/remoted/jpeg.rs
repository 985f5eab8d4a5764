//! The functions that nvJPEG's hardware decoder calls.

use std::sync::LazyLock;

use libloading::Library;
use remoting_cuda::jpeg::slot::*;
use remoting_cuda::jpeg::{COUNT_BITS, LATEST_VERSION, Picture, TABLE_SLOTS, TABLE_SYMBOL};
use zerocopy::FromZeros;

use crate::cuda::{Word, call_at, download, pattern, start};
use crate::rig::{QUOTA, Rig, text};

const GREY: usize = 2;
const AS_ARRAYS: usize = 0x800;

fn call_nvcuvid(symbol: &str, words: &[usize]) -> u32 {
    // SAFETY: this is the library under test.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libnvcuvid.so.1") }.unwrap());
    // SAFETY: only the address is taken.
    call_at(*unsafe { LIBRARY.get(symbol.as_bytes()) }.unwrap(), words)
}

pub struct Decoder {
    table: [usize; TABLE_SLOTS],
    handle: usize,
}

impl Decoder {
    pub fn new(context: usize) -> Self {
        let (mut table, mut handle) = ([0; TABLE_SLOTS], 0);
        assert_eq!(call_nvcuvid(TABLE_SYMBOL, &[(&mut table).word()]), 0);
        assert_eq!(call_at(table[CREATE_DECODER], &[(&mut handle).word(), 1, 0, 0, context]), 0);
        Self { table, handle }
    }

    pub fn destroy(&self) -> u32 {
        self.call(DESTROY_DECODER, &[])
    }

    fn call(&self, slot: usize, words: &[usize]) -> u32 {
        call_at(self.table[slot], &[&[self.handle], words].concat())
    }

    /// The first word that a slot writes to its first argument.
    fn get(&self, slot: usize, words: &[usize]) -> Result<usize, u32> {
        let mut out = [0; 27];
        let code = self.call(slot, &[&[(&mut out).word()], words].concat());
        if code == 0 { Ok(out[0]) } else { Err(code) }
    }

    /// Also gives the address of its surface.
    fn picture(&self, file: &[u8]) -> (Picture, usize) {
        let bitstream = self.get(CREATE_BITSTREAM, &[file.len()]).unwrap();
        let surface = self.get(CREATE_SURFACE, &[GREY, file.len(), 1]).unwrap();
        ok!(cuMemcpyHtoD_v2(self.get(LOCATE_BITSTREAM, &[bitstream]).unwrap(), file, file.len()));
        let mut picture = Picture::new_zeroed();
        (picture.bitstream, picture.surface) = (bitstream as u64, surface as u64);
        (picture, self.get(LOCATE_SURFACE, &[surface]).unwrap())
    }
}

remoted! {
    fn pictures_reach_the_engine_that_is_named_alone_and_in_batches() {
        let decoder = Decoder::new(start());
        let files = [pattern(5000), vec![7; 100]];
        let [(first, at_first), (second, at_second)] = files.each_ref().map(|it| decoder.picture(it));
        let is_decoded = |address, file: &[u8], engine| {
            download(address, file.len()).iter().zip(file).all(|(&to, from)| to == from + engine)
        };
        let fence = decoder.get(CREATE_FENCE, &[]).unwrap();
        assert_eq!(decoder.call(SIGNAL_FENCE, &[fence, 0]), 0);
        assert_eq!(decoder.call(DECODE, &[(&first).word(), fence, 0]), 0);
        assert!(is_decoded(at_first, &files[0], 0));
        assert_eq!(decoder.call(DECODE_ON_ENGINE, &[(&second).word(), 3, 0, fence]), 0);
        assert_eq!(decoder.call(WAIT_FOR_FENCE, &[fence, 0]), 0);
        assert!(is_decoded(at_second, &files[1], 3));
        let batch = [&first, &second];
        assert_eq!(decoder.call(DECODE_BATCH, &[(&batch).word(), 4 << COUNT_BITS | 2, 0, 0]), 0);
        assert!(is_decoded(at_first, &files[0], 4) && is_decoded(at_second, &files[1], 4));

        let mut version = 0_u32;
        assert_eq!(call_at(decoder.table[VERSION], &[(&mut version).word(), 0]), 0);
        assert_eq!(version, LATEST_VERSION, "the host's is later");
    } then |_, stderr| assert!(!stderr.contains("vgpu: "), "{stderr}");

    fn a_picture_that_would_overrun_the_library_never_reaches_it() {
        let decoder = Decoder::new(start());
        let (sound, _) = decoder.picture(&[1]);
        let decode = |engine, change: fn(&mut Picture)| {
            let mut picture = sound;
            change(&mut picture);
            decoder.call(DECODE_ON_ENGINE, &[(&picture).word(), engine, 0, 0])
        };
        assert_eq!(decode(7, |it| it.huffman[7].codes_by_length[15] = 162), 0);
        assert_eq!(decode(8, |_| ()), 1);
        assert_eq!(decode(0, |it| it.huffman[7].codes_by_length = [11; 16]), 1);
        assert_eq!(decode(0, |it| it.component_count = 4), 1);
        assert_eq!(decode(0, |it| (it.component_count, it.components[2].tables[1]) = (3, 4)), 1);
        assert_eq!(decode(0, |it| it.subsampling = 8), 1);
        assert_eq!(decode(0, |it| it.surface = it.bitstream), 400);
        assert_eq!(decode(0, |it| it.unused[1000] = 1), 801);
        assert_eq!(decoder.get(CREATE_SURFACE, &[AS_ARRAYS, 1, 1]), Err(801));
        assert_eq!(decoder.call(LOCATE_SURFACE, &[0, sound.surface.try_into().unwrap()]), 1);
    }

    fn buffers_count_against_the_quota() {
        let decoder = Decoder::new(start());
        let half = decoder.get(CREATE_BITSTREAM, &[QUOTA / 2]).unwrap();
        assert_eq!(decoder.get(CREATE_SURFACE, &[GREY, QUOTA / 4, 3]), Err(2));
        assert_eq!(decoder.call(DESTROY_BITSTREAM, &[half]), 0);
        decoder.get(CREATE_SURFACE, &[GREY, QUOTA / 4, 3]).unwrap();
    }

    fn buffers_end_with_their_decoder_and_that_with_its_context() {
        let primary = start();
        let [first, second] = [(); 2].map(|()| Decoder::new(primary));
        let (picture, _) = first.picture(&[1]);
        assert_eq!(first.destroy(), 0);
        assert_eq!(second.call(DECODE, &[(&picture).word(), 0, 0]), 400);
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        start();
        assert_eq!(second.get(CREATE_FENCE, &[]), Err(400));
    }

    fn a_process_has_only_so_many_decoders() {
        let context = start();
        let [first, ..] = [(); 128].map(|()| Decoder::new(context));
        let create = || call_at(first.table[CREATE_DECODER], &[(&mut 0_usize).word(), 1, 0, 0, context]);
        assert_eq!([create(), first.destroy(), create()], [801, 0, 0]);
    }

    fn video_is_refused_by_name() {
        assert_eq!(call_nvcuvid("cuvidCreateDecoder", &[]), 801);
        let (context, mut handle) = (start(), 0_usize);
        let create = Decoder::new(context).table[CREATE_DECODER];
        assert_eq!(call_at(create, &[(&mut handle).word(), 2, 0, 0, context]), 801);
    } then |_, stderr| {
        assert!(stderr.contains("cuvidCreateDecoder is not supported"), "{stderr}");
        assert!(stderr.contains("this use of CreateDecoder is not supported"), "{stderr}");
    };
}

#[test]
fn a_host_without_the_library_is_named() {
    if std::env::var_os(remoting_transport::agent::SOCKET_VARIABLE).is_some() {
        start();
        return assert_ne!(call_nvcuvid(TABLE_SYMBOL, &[(&mut [0_usize; TABLE_SLOTS]).word()]), 0);
    }
    // Taking the file away would let the loader find one of this machine's.
    let (rig, program) = (Rig::new(), std::env::current_exe().unwrap());
    let library = rig.0.path().join("libnvcuvid.so.1");
    std::fs::remove_file(&library).and_then(|()| std::fs::write(&library, "")).unwrap();
    let test = "jpeg::a_host_without_the_library_is_named";
    let command = [program.to_str().unwrap(), "--exact", test, "--nocapture"];
    let (status, _, stderr) = text(rig.run(QUOTA, &command).output().unwrap());
    assert!(status == Some(0) && stderr.contains("libnvcuvid.so.1 on the host"), "{stderr}");
}
