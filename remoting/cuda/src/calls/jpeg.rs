// The functions of `libnvcuvid` behind nvJPEG's hardware decoder, with their own arguments.
// nvJPEG copies a file's bytes to a bitstream, has an engine decode that into a surface, and
// converts the surface with its kernels. Fences order the engines with streams.
calls! {
    Internal(Cached, Free) JpegVersion (version: OUT32, zero: OneOf(&[0]));
    Internal(Waits, Free) CountJpegEngines (engine: JPEG, count: OUT32);
    Internal(Waits, Free) GetJpegLimits (limits: both(&JPEG_LIMITS));
    Internal(Waits, Free) GetDecoderLimits
        (decoder: Handle(Decoder), engine: JPEG, limits: out_array(&INT, Fixed(7)));

    Internal(Waits, MayAllocate) CreateDecoder (
        decoder: new(Decoder), engine: JPEG, limits: OneOf(&[0]), flags: OneOf(&[0]),
        context: Handle(Context),
    );
    Internal(ChangesObjects, Free) DestroyDecoder (decoder: Gone(Decoder));

    Internal(Waits, Allocates(bytes)) CreateBitstream
        (decoder: Handle(Decoder), bitstream: new(Bitstream), bytes: U32);
    Internal(ChangesObjects, Free) DestroyBitstream
        (decoder: Handle(Decoder), bitstream: Gone(Bitstream));
    Internal(Cached, Free) LocateBitstream
        (decoder: Handle(Decoder), address: OUT64, bitstream: Handle(Bitstream));

    Internal(Waits, MayAllocate) CreateDecoderSurface (
        decoder: Handle(Decoder), surface: new(DecoderSurface), format: LINEAR_FORMAT, width: U32,
        height: U32,
    );
    Internal(ChangesObjects, Free) DestroyDecoderSurface
        (decoder: Handle(Decoder), surface: Gone(DecoderSurface));
    /// The address, pitch and size of each plane.
    Internal(Cached, Free) LocateDecoderSurface (
        decoder: Handle(Decoder), planes: out_array(&LONG, Fixed(27)),
        surface: Handle(DecoderSurface),
    );

    Internal(Waits, Free) CreateFence (decoder: Handle(Decoder), fence: new(Fence));
    Internal(ChangesObjects, Free) DestroyFence (decoder: Handle(Decoder), fence: Gone(Fence));
    Internal(Queued, Free) SignalFence
        (decoder: Handle(Decoder), fence: Handle(Fence), stream: STREAM);
    Internal(Queued, Free) WaitForFence
        (decoder: Handle(Decoder), fence: Handle(Fence), stream: STREAM);

    /// The engine waits for `ready`, and signals `done`.
    Internal(Waits, Free) DecodePictures (
        decoder: Handle(Decoder), pictures: given_array(&PICTURE, Of(count)), count: U32,
        engine: U32, ready: Handle(Fence), done: Handle(Fence),
    );
}
